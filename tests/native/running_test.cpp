// The pump with its real threads. A lost wake-up shows as a wait that runs out.
#include "pump/running.h"

#include <sys/epoll.h>
#include <sys/wait.h>

#include <atomic>
#include <cstring>

#include "caches.h"
#include "fake_zeromq.h"
#include "pump/rank.h"
#include "pump/reader.h"

using namespace pdkv;
using namespace std::chrono_literals;

namespace {

constexpr uint64_t kReader = 1, kRank = 2, kLink = 7, kStaging = 1024, kCell = 16;
constexpr Shape kShape{2, 24, 4, 2, 8};
constexpr auto kPatience = 30s;
const std::string kAddress = "127.0.0.1:1";

// What a process has around its half of the pump.
struct Agent {
  TestCache cache;
  Bytes staging = Bytes(kStaging);
  std::shared_ptr<CacheCopier> copier;
  std::shared_ptr<CopyThread> copies = std::make_shared<CopyThread>();
  std::jthread copy_thread{[this] { copies->serve(); }};
  fake_zeromq::Socket server, client;
  Fd epoll{epoll_create1(0)}, stop{eventfd(0, 0)};
  std::shared_ptr<Sockets> sockets;
  std::vector<std::jthread> loop;

  explicit Agent(Dice& dice)
      : cache(kShape, dice),
        copier(std::make_shared<HostCopier>(cache.map, address_of(staging.data()), kStaging)) {
    epoll_event event{EPOLLIN, {.fd = stop.get()}};
    CHECK(epoll_ctl(epoll.get(), EPOLL_CTL_ADD, stop.get(), &event) == 0);
    sockets =
        std::get<0>(Sockets::open(std::get<ZeroMQ>(ZeroMQ::in("")), {&server, server.sign.get()},
                                  {&client, client.sign.get()}, epoll.get()));
  }

  // As a thread of Python's, it takes a turn whenever it is woken.
  void add_thread(std::function<void()> turn) {
    loop.emplace_back([this, turn] {
      while (!std::ranges::count(sockets->wait(2 * kPatience), stop.get())) turn();
    });
  }

  void close() {
    sockets->close();
    copies->close();
    eventfd_write(stop.get(), 1);
    loop.clear();
    copy_thread.join();
  }
};

template <class T>
class Mailbox {
 public:
  void put(std::vector<T> more) {
    const std::lock_guard lock(mutex_);
    items_.insert(items_.end(), more.begin(), more.end());
    changed_.notify_one();
  }

  T take() {
    std::unique_lock lock(mutex_);
    CHECK(changed_.wait_for(lock, kPatience, [&] { return !items_.empty(); }));
    const T item = items_.front();
    items_.pop_front();
    return item;
  }

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<T> items_;
};

// Four waves that follow each other have different blocks in the reader's cache.
Selection mine(uint64_t wave) {
  const uint64_t first = wave % 4 * 6;
  return whole_blocks(kShape, {first, first + 1, first + 2, first + 3, first + 4, first + 5});
}

Selection theirs(uint64_t wave) { return whole_blocks(kShape, Dice(wave).permutation(6)); }

void start_wave(Running<ReaderPump>& reader, uint64_t wave) {
  reader.with([&](ReaderPump& half, Seconds now) {
    half.start_staged(kLink, wave, theirs(wave), mine(wave), kStaging, /*overlaps=*/true, now);
  });
  reader.pass_on_news();
}

// Plays the library: each read is a copy from the rank's staging area to the reader's.
void make_reads(Running<ReaderPump>& reader, Bytes& here, const Bytes& there) {
  const auto take_read = [](ReaderPump& half, Seconds now) { return half.take_read(now); };
  while (const auto read = reader.with(take_read)) {
    reader.pass_on_news();
    std::memcpy(&here[read->here * read->unit], &there[read->there * read->unit],
                read->units * read->unit);
    reader.with([&](ReaderPump& half, Seconds now) {
      half.finish_read(read->call, {}, /*unsettled=*/false, now);
    });
  }
}

void check_landed(const WaveEnd& end, TestCache& here, TestCache& there) {
  CHECK(end.outcome.ok() && end.calls > 2);
  CHECK(here.stream_of(mine(end.wave)) == there.stream_of(theirs(end.wave)));
}

struct Pair {
  Dice dice{1};
  Agent here{dice}, there{dice};
  std::shared_ptr<Running<ReaderPump>> reader;
  std::shared_ptr<Running<RankPump>> rank;
  Mailbox<WaveEnd> ends;
  Mailbox<Frame> replies;

  // The rank has no thread of Python's until it is told to `echo`.
  explicit Pair(Seconds call_timeout = 60) {
    here.client.peer = &there.server;
    there.server.peer = &here.client;
    const Area area(kStaging, kCell);
    reader = std::make_shared<Running<ReaderPump>>(
        ReaderPump(kReader, here.cache.map, area, call_timeout, 0), here.copier, here.copies);
    rank = std::make_shared<Running<RankPump>>(RankPump(kRank, there.cache.map, area), there.copier,
                                               there.copies);
    reader->attach(here.sockets, Sockets::kClient);
    rank->attach(there.sockets, Sockets::kServer);
    CHECK(!here.sockets->dial(kAddress, fake_zeromq::kName, {}));
    reader->with([](ReaderPump& half, Seconds) {
      half.open_link(kLink, {kRank, kAddress, kStaging, kCell, 1});
    });
    for (int thread = 0; thread < 3; ++thread) here.add_thread([this] { readers_turn(); });
  }

  ~Pair() {
    here.close();
    there.close();
  }

  void readers_turn() {
    replies.put(here.sockets->receive(Sockets::kClient, /*unchecked=*/false));
    make_reads(*reader, here.staging, there.staging);
    ends.put(reader->with([](ReaderPump& half, Seconds) { return half.take_ends(); }));
  }

  void echo() {
    there.add_thread([this] {
      for (bool unchecked = false;; unchecked = true) {
        const std::vector<Frame> requests = there.sockets->receive(Sockets::kServer, unchecked);
        if (requests.empty()) return;
        for (const Frame& each : requests) CHECK(!there.sockets->send(Sockets::kServer, each));
      }
    });
  }

  void request(const std::string& bytes) {
    CHECK(!here.sockets->send(Sockets::kClient, {kAddress, bytes}));
    replies.put(here.sockets->receive(Sockets::kClient, /*unchecked=*/true));
  }

  void start(uint64_t wave) { start_wave(*reader, wave); }

  void move_four_waves(uint64_t first) {
    for (uint64_t wave = first; wave < first + 4; ++wave) start(wave);
    for (int count = 0; count < 4; ++count) check_landed(ends.take(), here.cache, there.cache);
  }
};

void a_rank_serves_waves_with_no_thread_of_pythons() {
  Pair pair;
  for (uint64_t wave = 0; wave < 400; wave += 4) pair.move_four_waves(wave);
}

void control_frames_pass_beside_waves_and_without_them() {
  Pair pair;
  pair.echo();
  pair.echo();
  std::jthread waves([&] {
    for (uint64_t wave = 0; wave < 200; wave += 4) pair.move_four_waves(wave);
  });
  const auto converse = [&](int at_once) {
    for (int count = 0; count < at_once; ++count) pair.request("hello");
    for (int count = 0; count < at_once; ++count) CHECK(pair.replies.take().bytes == "hello");
  };
  for (int round = 0; round < 500; ++round) converse(1);
  waves.join();
  for (int round = 0; round < 500; ++round) converse(round % 100 ? 1 : 1000);
}

void a_wave_to_a_silent_rank_times_out() {
  Pair pair(/*call_timeout=*/0.05);
  pair.there.sockets->close();
  pair.start(1);
  CHECK(pair.ends.take().outcome.code == kWaitTimeout);
}

void a_pump_can_be_closed_in_the_middle_of_its_waves() {
  for (uint64_t round = 0; round < 50; ++round) {
    Pair pair;
    for (uint64_t wave = 0; wave < 4; ++wave) pair.start(wave);
    pair.ends.take();
    if (round % 2) {
      pair.rank->close();
      for (int count = 0; count < 3; ++count) pair.ends.take();
    }
  }
}

void the_copier_is_freed_outside_the_pumps_lock() {
  std::shared_ptr<Running<RankPump>> rank;
  bool freed = false;
  std::shared_ptr<CacheCopier> copier(new HostCopier({}, 0, 0), [&](CacheCopier* each) {
    delete each;
    std::promise<void> entered;
    std::jthread other([&] { rank->with([&](RankPump&, Seconds) { entered.set_value(); }); });
    CHECK(entered.get_future().wait_for(kPatience) == std::future_status::ready);
    freed = true;
  });
  rank = std::make_shared<Running<RankPump>>(RankPump(kRank, {}, Area(0, 0)), std::move(copier),
                                             std::make_shared<CopyThread>());
  rank->close();
  CHECK(freed);
}

void a_forked_child_that_closes_the_sockets_leaves_the_parents_alone() {
  Pair pair;
  const pid_t child = fork();
  if (child == 0) {
    pair.there.sockets->close();
    _exit(0);
  }
  int status = -1;
  CHECK(waitpid(child, &status, 0) == child && status == 0);
  pair.move_four_waves(0);
}

// ---- Agents that have both halves on one Sockets

// A copier whose copies can be held up, or made to fail.
struct TroubledCopier : HostCopier {
  using HostCopier::HostCopier;

  std::atomic<bool> held = false, broken = false;

  Failure copy(const Copy& copy) override {
    held.wait(true);
    if (broken) return Error{EIO, "injected"};
    return HostCopier::copy(copy);
  }
};

// It pulls into the Agent's cache. What it offers has a cache, a staging area and a copier apart.
struct Both : Agent {
  TestCache offered;
  Bytes offered_staging = Bytes(kStaging);
  std::shared_ptr<TroubledCopier> gatherer;
  std::shared_ptr<CopyThread> gathers = std::make_shared<CopyThread>();
  std::jthread gather_thread{[this] { gathers->serve(); }};
  std::shared_ptr<Running<ReaderPump>> reader;
  std::shared_ptr<Running<RankPump>> rank;
  Mailbox<WaveEnd> ends;
  Mailbox<Outcome> faults;
  uint64_t cluster;
  Both* peer = nullptr;

  Both(Dice& dice, uint64_t own_cluster, Seconds call_timeout)
      : Agent(dice),
        offered(kShape, dice),
        gatherer(std::make_shared<TroubledCopier>(offered.map, address_of(offered_staging.data()),
                                                  kStaging)),
        cluster(own_cluster) {
    const Area area(kStaging, kCell);
    reader = std::make_shared<Running<ReaderPump>>(
        ReaderPump(cluster, cache.map, area, call_timeout, 0), copier, copies);
    rank = std::make_shared<Running<RankPump>>(RankPump(cluster, offered.map, area), gatherer,
                                               gathers);
    reader->attach(sockets, Sockets::kClient);
    rank->attach(sockets, Sockets::kServer);
  }

  void link_to(Both& other) {
    peer = &other;
    CHECK(!sockets->dial(kAddress, fake_zeromq::kName, {}));
    reader->with([&](ReaderPump& half, Seconds) {
      half.open_link(kLink, {other.cluster, kAddress, kStaging, kCell, 1});
    });
    for (int thread = 0; thread < 2; ++thread) loop.emplace_back([this] { serve(); });
  }

  // As in pdkv/driver/loop.py, the rank's half is not looked at if only the bell has rung.
  void serve() {
    for (;;) {
      const std::vector<int> news = sockets->wait(2 * kPatience);
      if (std::ranges::count(news, stop.get())) return;
      if (news != std::vector{sockets->bell()}) {
        const auto fault = rank->with([](RankPump& half, Seconds) { return half.fault(); });
        if (fault) faults.put({*fault});
      }
      make_reads(*reader, staging, peer->offered_staging);
      ends.put(reader->with([](ReaderPump& half, Seconds) { return half.take_ends(); }));
    }
  }

  void pull_four_waves(uint64_t first) {
    for (uint64_t wave = first; wave < first + 4; ++wave) start_wave(*reader, wave);
    for (int count = 0; count < 4; ++count) check_landed(ends.take(), cache, peer->offered);
  }

  void close_both() {
    close();
    gathers->close();
    gather_thread.join();
  }
};

struct TwoWays {
  Dice dice{1};
  Both one, other;

  explicit TwoWays(Seconds call_timeout = 60)
      : one(dice, 1, call_timeout), other(dice, 2, call_timeout) {
    one.client.peer = &other.server;
    other.server.peer = &one.client;
    other.client.peer = &one.server;
    one.server.peer = &other.client;
    one.link_to(other);
    other.link_to(one);
  }

  ~TwoWays() {
    one.close_both();
    other.close_both();
  }
};

void waves_go_both_ways_at_once() {
  TwoWays agents;
  const auto pull = [](Both& agent) {
    for (uint64_t wave = 0; wave < 200; wave += 4) agent.pull_four_waves(wave);
  };
  const std::jthread one_way(pull, std::ref(agents.one));
  pull(agents.other);
}

void an_agent_pulls_while_its_own_gather_is_stuck() {
  TwoWays agents;
  agents.one.gatherer->held = true;
  start_wave(*agents.other.reader, 0);
  const auto gathering = [](RankPump& half, Seconds now) { return !half.running(now).empty(); };
  while (!agents.one.rank->with(gathering)) std::this_thread::yield();

  agents.one.pull_four_waves(0);

  agents.one.gatherer->held = false;
  agents.one.gatherer->held.notify_all();
  check_landed(agents.other.ends.take(), agents.other.cache, agents.one.offered);
}

void a_ranks_fault_is_not_taken_for_the_readers_news() {
  TwoWays agents;
  agents.one.gatherer->broken = true;
  start_wave(*agents.other.reader, 0);
  CHECK(agents.one.faults.take().code == kCopyFailed);
  CHECK(agents.other.ends.take().outcome.code == kCopyFailed);
}

void the_readers_ticks_go_on_when_the_ranks_have_stopped() {
  TwoWays agents(/*call_timeout=*/1);
  agents.other.sockets->attach(Sockets::kServer, nullptr);  // so it answers no Stage
  start_wave(*agents.one.reader, 0);
  agents.other.pull_four_waves(0);  // `one`'s rank asks for ticks, and then for none
  CHECK(agents.one.ends.take().outcome.code == kWaitTimeout);
}

}  // namespace

int main() {
  RUN(a_rank_serves_waves_with_no_thread_of_pythons());
  RUN(control_frames_pass_beside_waves_and_without_them());
  RUN(a_wave_to_a_silent_rank_times_out());
  RUN(a_pump_can_be_closed_in_the_middle_of_its_waves());
  RUN(the_copier_is_freed_outside_the_pumps_lock());
  RUN(a_forked_child_that_closes_the_sockets_leaves_the_parents_alone());
  RUN(waves_go_both_ways_at_once());
  RUN(an_agent_pulls_while_its_own_gather_is_stuck());
  RUN(a_ranks_fault_is_not_taken_for_the_readers_news());
  RUN(the_readers_ticks_go_on_when_the_ranks_have_stopped());
}
