// Memory that other processes on this host can map, for the shm transport.
//
// The library's API names memory only by address. So each allocation is a sealed memfd, listed by
// its address, and an instance can find the descriptor to give to a peer that is linking.
#pragma once

#include <memory>

#include "kernels/system.h"

namespace pdkv::sim {

// A file mapped at a 2 MiB boundary.
class Mapping {
 public:
  static Result<Mapping> of(int fd, uint64_t size, int protection);
  Mapping(Mapping&& other) noexcept
      : address_(other.address_), size_(std::exchange(other.size_, 0)) {}
  ~Mapping();

  uint64_t address() const { return address_; }
  uint64_t size() const { return size_; }

 private:
  Mapping(uint64_t address, uint64_t size) : address_(address), size_(size) {}
  uint64_t address_, size_;
};

class SharedMemory {
 public:
  // Allocates zeroed memory. With `populate` the kernel backs it now, with its huge pages if it
  // can.
  static Result<std::shared_ptr<SharedMemory>> allocate(uint64_t size, bool populate);
  // The live allocation that holds all of [address, address + size), or null.
  static std::shared_ptr<SharedMemory> find(uint64_t address, uint64_t size);

  SharedMemory(Fd file, Mapping mapping) : file_(std::move(file)), mapping_(std::move(mapping)) {}
  ~SharedMemory();

  int fd() const { return file_.get(); }
  uint64_t address() const { return mapping_.address(); }
  uint64_t size() const { return mapping_.size(); }

 private:
  Fd file_;
  Mapping mapping_;
};

// Whether this process has memory at all of [address, address + size).
bool is_mapped(uint64_t address, uint64_t size);

}  // namespace pdkv::sim
