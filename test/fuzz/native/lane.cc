// Runs pairs of lanes over real sockets, with frames and records that are nearly right. Several owners run at once, and
// share the lane threads. Usage: lane SEED ROUNDS SECONDS
#include "../../../native/lane-thread.h"

#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include <chrono>
#include <list>

#include "lane-sinks.h"

namespace fuzz {

constexpr int kOwners = 3;
constexpr auto kHang = std::chrono::seconds(60);

class Trial {
 public:
  explicit Trial(uint32_t seed) : random_(seed) {}

  // Returns whether all was delivered.
  bool Run() {
    const bool isBlocks = OneIn(2), isThreaded = !isBlocks && !OneIn(3);
    for (size_t count = 1 + Below(12); count > 0; count--) isBlocks ? AddBlockFrame() : AddRoundFrame();
    const bool isDamaged = OneIn(2), isTampered = OneIn(8), isCutShort = OneIn(8);
    if (isDamaged) Damage();

    int near[2], far[2];
    CHECK(socketpair(AF_UNIX, SOCK_STREAM, 0, near) == 0 && socketpair(AF_UNIX, SOCK_STREAM, 0, far) == 0);
    Hop forward{near[1], far[1], isTampered ? Below(sent_.size() + 600) : SIZE_MAX}, back{far[1], near[1], SIZE_MAX};
    CheckedRounds unused;
    RoundReader nothing(unused), rounds(isThreaded ? static_cast<RoundSink&>(queue_) : rounds_);
    blocks_.table.hashWays = 1 + Below(kMaxHashWays);
    BlockReader blocks(blocks_);
    const Bytes key(32, 7);
    Lane sender({near[0], false, "lane", key, {}}, nothing, 1);
    Lane receiver({far[0], true, "lane", key, {}}, isBlocks ? static_cast<LaneReader&>(blocks) : rounds, 1 + Below(1 << 20));
    const std::shared_ptr<LaneThread> threads[] = {isThreaded ? LaneThread::Share(2) : nullptr,
                                                   isThreaded ? LaneThread::Share(2) : nullptr};
    uint64_t ids[2] = {};
    if (isThreaded) {
      ids[0] = threads[0]->Add(sender, [] {});
      ids[1] = threads[1]->Add(receiver, [] {});
    }

    const auto startedAt = std::chrono::steady_clock::now();
    std::optional<LaneError> end;
    for (size_t turns = isCutShort ? Below(40) : SIZE_MAX; turns > 0 && !end; turns--) {
      CHECK(std::chrono::steady_clock::now() - startedAt < kHang);
      Feed(sender);
      if (isThreaded) threads[0]->Wake();
      else sender.Turn();
      const bool hasMoved = forward.Move(random_) | back.Move(random_);
      if (!isThreaded) receiver.Turn();
      const LaneNews news = sender.TakeNews();
      // A piece is freed as soon as it has been counted, so the sanitizer sees any later use of it.
      for (size_t count = news.sentPieces; count > 0; count--) pieces_.pop_front();
      if (news.end) forward.isAtEnd = true;
      end = receiver.TakeNews().end;
      if (isThreaded && Drain()) threads[1]->Wake();
      if (isThreaded && !hasMoved) usleep(50);
    }
    for (int side = 0; isThreaded && side < 2; side++) threads[side]->Remove(ids[side]);
    pieces_.clear();
    spares_.clear();
    close(near[1]);
    close(far[1]);

    const Bytes& delivered = isBlocks ? blocks_.delivered : rounds_.delivered;
    if (isBlocks) sent_ = WithoutHints(sent_);
    CHECK(StartsWith(sent_, delivered));
    if (!isDamaged && !isTampered && end) CHECK(delivered == sent_ && end->problem.empty() && end->number == 0);
    if (end && end->isViolation) CHECK(isDamaged);
    return delivered == sent_;
  }

 private:
  // Passes bytes on in pieces of any size, and may change one of them.
  struct Hop {
    int from, to;
    size_t tamperAt, passed = 0;
    bool isAtEnd = false;
    Bytes held{};

    bool Move(std::mt19937& random) {
      if (held.empty()) {
        held.resize(random() % 4 == 0 ? 1 + random() % 40 : 1 + random() % 300'000);
        const ssize_t count = recv(from, held.data(), held.size(), MSG_DONTWAIT);
        held.resize(std::max<ssize_t>(count, 0));
        if (count == 0 || (count < 0 && isAtEnd)) shutdown(to, SHUT_WR);
        if (tamperAt >= passed && tamperAt - passed < held.size()) held[tamperAt - passed] ^= 1 << random() % 8;
        passed += held.size();
      }
      const ssize_t count = held.empty() ? 0 : send(to, held.data(), held.size(), MSG_DONTWAIT | MSG_NOSIGNAL);
      held.erase(held.begin(), held.begin() + std::max<ssize_t>(count, 0));
      // A changed length in the handshake leaves both ends waiting, until their owners' timeouts.
      quietTurns = count > 0 ? 0 : quietTurns + 1;
      if (tamperAt < passed && quietTurns > 200) shutdown(to, SHUT_WR);
      return count > 0;
    }
    size_t quietTurns = 0;
  };

  std::mt19937 random_;
  Bytes sent_;
  std::vector<size_t> starts_;
  size_t fed_ = 0;
  std::deque<Bytes> pieces_;
  std::list<Bytes> spares_;
  CheckedBlocks blocks_;
  CheckedRounds rounds_;
  FrameQueue queue_;

  size_t Below(size_t limit) { return random_() % limit; }
  bool OneIn(size_t count) { return Below(count) == 0; }

  void AddBlockFrame() {
    const Model& model = TheModel();
    const bool isCoded = OneIn(4);
    const size_t count = OneIn(60) ? 2 : 1 + Below(6);
    Bytes entries, payload;
    for (size_t index = 0; index < count; index++) {
      const size_t block = Below(model.blocks.size() - (count == 2 && OneIn(4) ? 0 : 1));
      const uint32_t method = isCoded ? Below(4) : 0;
      const size_t length = method == 0 ? model.lengths[block] : Below(model.lengths[block]);
      Append(entries, block);
      if (isCoded) Append(entries, length), Append(entries, method);
      payload.insert(payload.end(), model.blocks[block].begin(), model.blocks[block].begin() + length);
    }
    starts_.push_back(sent_.size());
    Append(sent_, (isCoded ? 2 : 1) | Below(2) << 8 | count << 16);
    Append(sent_, payload.size());
    for (const Bytes& part : {entries, payload}) sent_.insert(sent_.end(), part.begin(), part.end());
    if (OneIn(6)) Append(sent_, 3), Append(sent_, 0);
  }

  void AddRoundFrame() {
    const size_t lengths[] = {24, 25, 24 + Below(3000), 16384, 20000, 20000, OneIn(20) ? size_t{1} << 20 : 100'000};
    const size_t length = lengths[Below(std::size(lengths))];
    starts_.push_back(sent_.size());
    Append(sent_, length);
    const auto noise = TheModel().blocks.back().begin() + Below(4);
    sent_.insert(sent_.end(), noise, noise + length - 4);
  }

  void Damage() {
    const size_t at = OneIn(4) ? Below(sent_.size()) : std::min(starts_[Below(starts_.size())] + Below(20), sent_.size() - 1);
    if (OneIn(8)) sent_.resize(at + 1);
    else sent_[at] = OneIn(2) ? sent_[at] ^ 1 << Below(8) : OneIn(2) ? 0xff : 0;
  }

  void Feed(Lane& lane) {
    std::vector<Span<const uint8_t>> spans;
    for (size_t count = Below(4); count > 0 && fed_ < sent_.size(); count--) {
      const size_t length = std::min(sent_.size() - fed_, OneIn(3) ? Below(30) : Below(600'000));
      const Bytes& piece = pieces_.emplace_back(sent_.begin() + fed_, sent_.begin() + fed_ + length);
      spans.push_back({piece.data(), length});
      fed_ += length;
    }
    lane.Queue(spans);
    if (fed_ == sent_.size()) lane.Finish();
  }

  // Returns whether the queue was full.
  bool Drain() {
    const auto forget = [&](Span<uint8_t> spare) { spares_.remove_if([&](auto& one) { return one.data() == spare.data; }); };
    size_t bytes = 0;
    for (const auto& [spare, copy] : queue_.TakeFrames()) {
      rounds_.Take(spare.data == nullptr ? copy : Bytes(spare.data, spare.data + spare.length));
      bytes += spare.length + copy.size();
      forget(spare);
    }
    const size_t length = OneIn(3) ? 100'000 : 20000;
    if (OneIn(8)) for (const auto spare : queue_.RecallAllBut(length)) forget(spare);
    if (spares_.size() < 4) queue_.Offer({spares_.emplace_back(length).data(), length});
    return bytes >= FrameQueue::kFullBytes;
  }
};

}  // namespace fuzz

int main(int, char** arguments) {
  using namespace fuzz;
  CHECK(TlsSocket::IsAvailable());
  const uint32_t seed = std::atol(arguments[1]);
  const auto end = std::chrono::steady_clock::now() + std::chrono::duration<double>(std::atof(arguments[3]));
  const double rounds = std::atof(arguments[2]);
  std::atomic<long> started{0}, tried{0}, accepted{0};
  std::vector<std::thread> owners;
  for (int owner = 0; owner < kOwners; owner++) {
    owners.emplace_back([&] {
      for (long round; (round = started++) < rounds && std::chrono::steady_clock::now() < end; tried++) {
        accepted += Trial(seed * 1'000'003 + round).Run();
      }
    });
  }
  for (auto& owner : owners) owner.join();
  std::printf("{\"tried\":%ld,\"accepted\":%ld}\n", tried.load(), accepted.load());
}
