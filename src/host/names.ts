export const PROTOCOL = '/tensorswap/1.0.0'
export const DHT_PROTOCOL = '/tensorswap/kad/1.0.0'
export const DEFAULT_PORT = 7447
export const DEFAULT_LANE_PORT = 7448

/** The optional features of a session. */
export const LANES_FEATURE = 'lanes'
export const CODING_FEATURE = 'coding'
