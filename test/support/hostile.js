/** It clears the screen, starts a line, sets the title by C1, reverses the text and closes a quotation. */
export const HOSTILE = 'a\x1b[2J\r\nforged: 1\x9d0;title\x9c\u202e\u200f\u2028"\'b'

/** What must not reach a terminal or a log. A forged line shows in the carriage return before it. */
export const RAW_MARK = /(?!\n)[\p{Cc}\p{Bidi_Control}\u2028\u2029]/u
