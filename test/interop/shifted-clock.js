// Loaded with `--import`, this sets a process's clock off by `CLOCK_SHIFT_MS`.
const { now } = Date
Date.now = () => now() + Number(process.env.CLOCK_SHIFT_MS)
