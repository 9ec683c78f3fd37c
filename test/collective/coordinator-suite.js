import { EventEmitter, once } from 'node:events'
import { expect, onTestFinished, test } from 'vitest'

/** Attaches a seat through `attach(seat, events)`, and logs what it is told. */
export function watch(attach, seat) {
  const news = new EventEmitter()
  const seen = { seat, log: [], records: [], present: [], lost: undefined }
  const note = (entry) => seen.log.push(entry) && news.emit('news')
  const handle = attach(seat, {
    record(version, record) {
      Object.assign(seen, { version, record }).records.push(record)
      note({ version, record })
    },
    present(seats) {
      seen.present = seats.toSorted()
      note({ seats })
    },
    lost(reason) {
      seen.lost = reason
      note({ reason })
    },
  })
  onTestFinished(() => handle.close())
  return Object.assign(seen, {
    handle,
    async until(isSo) {
      while (!isSo(seen)) {
        if (seen.lost) throw new Error(seen.lost)
        await once(news, 'news')
      }
      return seen
    },
    write(record) {
      handle.propose(seen.version, record)
      return seen.until(() => seen.record === record)
    },
  })
}

export const seated = (attach, seat) => watch(attach, seat).until(({ version }) => version !== undefined)

/** What every coordinator promises. `start` resolves to `attach(seat, events)` for a new group. */
export function coordinatorSuite(start) {
  test('tells a seat who is present and then the current record, but never from within a call', async () => {
    const attach = await start()
    const first = watch(attach, 'a')
    expect(first.log).toEqual([])
    await first.until(({ version }) => version === 0)
    expect(first.log).toEqual([{ seats: ['a'] }, { version: 0, record: '' }])
    const written = first.write('één ✓')
    expect(first.record).toBe('')
    await written
    await first.write('x'.repeat(300_000))
    const second = await seated(attach, 'b c/d')
    expect(second.present).toEqual(['a', 'b c/d'])
    expect([second.version, second.records]).toEqual([first.version, [first.record]])
  })

  test('ignores a proposal for a version that has passed', async () => {
    const seat = await seated(await start(), 'a')
    await seat.write('one')
    seat.handle.propose(0, 'stale')
    await seat.write('two')
    await seat.write('three')
    expect(seat.records).toEqual(['', 'one', 'two', 'three'])
  })

  test('lets one of many racing proposals win, and shows all seats every record in one order', async () => {
    const attach = await start()
    const seats = await Promise.all(['a', 'b', 'c', 'd'].map((seat) => seated(attach, seat)))
    const append = async (seat) => {
      while (seat.record.split(seat.seat).length <= 5) {
        const { version, record } = seat
        seat.handle.propose(version, record + seat.seat)
        await seat.until(() => seat.version > version)
      }
      await seat.until(({ record }) => record.length === 20)
    }
    await Promise.all(seats.map(append))
    const last = seats[0].record
    expect([...last].sort().join('')).toBe('aaaaabbbbbcccccddddd')
    for (const { records } of seats) expect(records).toEqual(Array.from({ length: 21 }, (_, end) => last.slice(0, end)))
  })

  test('shows a seat as present before its record, and as gone after it', async () => {
    const attach = await start()
    const observer = await seated(attach, 'observer')
    for (const name of ['a', 'b', 'c']) {
      const seat = await seated(attach, name)
      await seat.write(name)
      seat.handle.close()
      await observer.until(({ record, present }) => record === name && present.length === 1)
    }
    const story = observer.log.slice(2).map(({ seats, record }) => record ?? seats.length)
    expect(story).toEqual([2, 'a', 1, 2, 'b', 1, 2, 'c', 1])
  })

  test('neither heeds nor tells a seat that has closed, and keeps the record when all have', async () => {
    const attach = await start()
    const [gone, stays] = await Promise.all([seated(attach, 'gone'), seated(attach, 'stays')])
    gone.handle.close()
    const told = gone.log.length
    gone.handle.propose(0, 'too late')
    await stays.until(({ present }) => present.join() === 'stays')
    await stays.write('kept')
    stays.handle.close()
    const later = await seated(attach, 'later')
    await later.until(({ present }) => present.join() === 'later')
    expect([stays.records, later.records, gone.log.length]).toEqual([['', 'kept'], ['kept'], told])
  })
}
