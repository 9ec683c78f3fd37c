// The options by which a command finds the daemon.
import { resolve } from 'node:path'
import type { Command } from 'commander'
import { socketPath } from '../daemon/socket-file.js'
import { defaultHome } from '../store/home/home.js'
import { setting } from './peer-flags.js'

export interface DaemonFlags {
  home?: string
  socket?: string
}

export function withSocketFlag(command: Command): Command {
  return command.option('--socket <path>', "the daemon's control socket (default: one for each home)")
}

export function withDaemonFlags(command: Command): Command {
  return withSocketFlag(command.option('--home <dir>', "the daemon's home"))
}

export function homeOf(flags: DaemonFlags): string {
  return resolve(setting('home', flags.home, String) ?? defaultHome())
}

export function socketOf(flags: DaemonFlags): string {
  return socketPath(setting('socket', flags.socket, String), homeOf(flags))
}
