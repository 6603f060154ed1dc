// The pump with its real threads. A lost wake-up shows as a wait that runs out.
#include "pump/running.h"

#include <sys/epoll.h>
#include <sys/wait.h>

#include <cstring>

#include "caches.h"
#include "fake_zeromq.h"
#include "pump/rank.h"
#include "pump/reader.h"

using namespace pdkv;
using namespace std::chrono_literals;

namespace {

constexpr uint64_t kReader = 1, kRank = 2, kLink = 7, kStaging = 1024, kPage = 16;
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
    const Area area(kStaging, kPage);
    reader = std::make_shared<Running<ReaderPump>>(
        ReaderPump(kReader, here.cache.map, area, call_timeout, 0), here.copier, here.copies);
    rank = std::make_shared<Running<RankPump>>(RankPump(kRank, there.cache.map, area), there.copier,
                                               there.copies);
    reader->attach(here.sockets, Sockets::kClient);
    rank->attach(there.sockets, Sockets::kServer);
    CHECK(!here.sockets->dial(kAddress, fake_zeromq::kName, {}));
    reader->with([](ReaderPump& half, Seconds) {
      half.open_link(kLink, {kRank, kAddress, kStaging, kPage, 1});
    });
    for (int thread = 0; thread < 3; ++thread) here.add_thread([this] { readers_turn(); });
  }

  ~Pair() {
    here.close();
    there.close();
  }

  void readers_turn() {
    replies.put(here.sockets->receive(Sockets::kClient, /*unchecked=*/false));
    while (const auto read =
               reader->with([](ReaderPump& half, Seconds now) { return half.take_read(now); })) {
      reader->pass_on_news();
      std::memcpy(&here.staging[read->here * read->unit], &there.staging[read->there * read->unit],
                  read->units * read->unit);
      reader->with([&](ReaderPump& half, Seconds now) {
        half.finish_read(read->call, {}, /*unsettled=*/false, now);
      });
    }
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

  // Four waves that follow each other have different blocks here.
  static Selection mine(uint64_t wave) {
    const uint64_t first = wave % 4 * 6;
    return whole_blocks(kShape, {first, first + 1, first + 2, first + 3, first + 4, first + 5});
  }
  static Selection theirs(uint64_t wave) { return whole_blocks(kShape, Dice(wave).permutation(6)); }

  void start(uint64_t wave) {
    reader->with([&](ReaderPump& half, Seconds now) {
      half.start_staged(kLink, wave, theirs(wave), mine(wave), kStaging, /*overlaps=*/true, now);
    });
    reader->pass_on_news();
  }

  void move_four_waves(uint64_t first) {
    for (uint64_t wave = first; wave < first + 4; ++wave) start(wave);
    for (int count = 0; count < 4; ++count) {
      const WaveEnd end = ends.take();
      CHECK(end.outcome.ok() && end.calls > 2);
      CHECK(here.cache.stream_of(mine(end.wave)) == there.cache.stream_of(theirs(end.wave)));
    }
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

}  // namespace

int main() {
  RUN(a_rank_serves_waves_with_no_thread_of_pythons());
  RUN(control_frames_pass_beside_waves_and_without_them());
  RUN(a_wave_to_a_silent_rank_times_out());
  RUN(a_pump_can_be_closed_in_the_middle_of_its_waves());
  RUN(the_copier_is_freed_outside_the_pumps_lock());
  RUN(a_forked_child_that_closes_the_sockets_leaves_the_parents_alone());
}
