import { type ErrorCode, TensorSwapError } from '../../errors.js'

const CODES = {
  'no-repo': 'NOT_FOUND',
  'no-revision': 'NOT_FOUND',
  gated: 'REFUSED',
  'left-out': 'NOT_FOUND',
  'team-away': 'UNREACHABLE',
} satisfies Record<string, ErrorCode>

/** A refusal that the Hub's clients must be able to tell from a failure. */
export class NotServed extends TensorSwapError {
  readonly why: keyof typeof CODES

  constructor(why: keyof typeof CODES, message: string) {
    super(CODES[why], message)
    this.why = why
  }
}
