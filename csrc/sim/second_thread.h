// Shares a large read between the calling thread and a second one.
//
// One core cannot copy as fast as memory allows, so a large read is cut into chunks that either
// thread may take. The caller never depends on the second thread: if that one does not get a core,
// the caller reads every chunk itself.
#pragma once

#include <functional>

#include "sim/plan.h"

namespace pdkv::sim {

struct Sharing {
  uint64_t chunk;     // the bytes that a thread takes at a time
  uint64_t worth_it;  // the least work left for which a second thread is started
};

// `lane` is 0 on the calling thread and 1 on the second.
using ChunkReader = std::function<Failure(size_t lane, Range chunk)>;

// Reads every chunk of `range`, stopping at the first failure or at the deadline. When it returns,
// `read` is not running and will not be called again.
Failure read_chunks(Range range, const Sharing& sharing, Deadline deadline,
                    const ChunkReader& read);

}  // namespace pdkv::sim
