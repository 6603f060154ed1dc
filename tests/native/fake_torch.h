// torch's stable C interface, for the operators of pump/torch.h. One file of a program includes it.
//
// As on a device, an operator runs only when its stream is waited for. Each view and index is
// checked against its bounds, and each handle must be given up exactly once.
#pragma once

#include <algorithm>
#include <cstring>
#include <functional>
#include <set>
#include <string_view>

#include "check.h"
#include "kernels/system.h"

namespace fake_torch {

struct Tensor {
  std::byte* data;
  uint64_t item;  // bytes
  uint64_t rows, columns = 1;
  int64_t dimensions = 1;
  std::vector<uint64_t> elements{};  // of a view with four axes: where each lies, in their order

  uint64_t line() const { return columns * item; }
  uint64_t bytes() const { return rows * line(); }

  // As int64, for an int32 or an int64 tensor.
  uint64_t get(uint64_t at) const {
    CHECK(at < rows * columns && item >= 4);
    if (item == 8) return reinterpret_cast<uint64_t*>(data)[at];
    return static_cast<uint64_t>(int64_t{reinterpret_cast<int32_t*>(data)[at]});
  }
  void set(uint64_t at, uint64_t value) const {
    CHECK(at < rows * columns && item == 8);
    reinterpret_cast<uint64_t*>(data)[at] = value;
  }
  std::byte* row(uint64_t at) const {
    CHECK(at < rows);
    return data + at * line();
  }
};

using List = std::vector<uint64_t>;
using Operator = std::function<void()>;

inline std::set<void*> handles;
inline std::vector<Operator> stream;
inline uint64_t launches = 0, reorderings = 0, largest_indexed = 0;
inline uint64_t failing_launch = 0;  // counted from 1
inline const char* failure = "";     // null, as before torch 2.13, if it does not say
inline bool drops_after_failure = false;

inline void* handle_for(Tensor tensor) { return *handles.insert(new Tensor(tensor)).first; }

inline void synchronize() {
  for (const Operator& each : std::exchange(stream, {})) each();
}

template <class T>
T take(uint64_t address) {
  T* owned = reinterpret_cast<T*>(address);
  const T value = *owned;
  delete owned;
  return value;
}

inline Tensor take_tensor(uint64_t handle) {
  CHECK(handles.erase(pdkv::pointer(handle)) == 1);
  return take<Tensor>(handle);
}

inline Operator indexing(Tensor table, Tensor index, Tensor values, bool select) {
  const bool scalar = values.dimensions == 0 && !select;
  CHECK(table.dimensions == 2 && index.dimensions == 1 && index.item == 8);
  CHECK(values.item == table.item);
  CHECK(scalar || (values.rows == index.rows && values.columns == table.columns));
  largest_indexed = std::max(largest_indexed, table.bytes());
  return [=] {
    for (uint64_t at = 0; at < index.rows; ++at) {
      std::byte* line = table.row(index.get(at));
      if (select) {
        std::memcpy(values.row(at), line, table.line());
      } else if (scalar) {
        for (uint64_t to = 0; to < table.line(); ++to) line[to] = values.data[to % values.item];
      } else {
        std::memcpy(line, values.row(at), table.line());
      }
    }
  };
}

inline Operator reordering(Tensor to, Tensor from) {
  CHECK(to.item == from.item && to.elements.size() == from.elements.size());
  // CANN would copy a strided destination out and back.
  CHECK(std::ranges::is_sorted(to.elements) && to.elements.back() + 1 == to.elements.size());
  ++reorderings;
  return [=] {
    for (size_t at = 0; at < to.elements.size(); ++at) {
      std::memcpy(to.data + at * to.item, from.data + from.elements[at] * to.item, to.item);
    }
  };
}

inline std::vector<uint64_t> elements_of(const int64_t* sizes, const int64_t* strides) {
  std::vector<uint64_t> elements{0};
  for (size_t axis = 0; axis < 4; ++axis) {
    for (const uint64_t start : std::exchange(elements, {})) {
      for (int64_t at = 0; at < sizes[axis]; ++at) {
        elements.push_back(start + static_cast<uint64_t>(at * strides[axis]));
      }
    }
  }
  return elements;
}

// Takes over the arguments after the first.
inline Operator operator_for(std::string_view name, Tensor self, const uint64_t* stack) {
  if (name == "aten::index_select") {
    CHECK(stack[1] == 0);
    return indexing(self, take_tensor(stack[2]), take_tensor(stack[3]), /*select=*/true);
  }
  if (name == "aten::index_put_") {
    const Tensor index = take_tensor(take<uint64_t>(take<List>(stack[1]).at(0)));
    return indexing(self, index, take_tensor(stack[2]), /*select=*/false);
  }
  if (name == "aten::zero_") return [=] { std::memset(self.data, 0, self.bytes()); };
  if (name == "aten::copy_") {
    const Tensor from = take_tensor(stack[1]);
    if (self.dimensions == 4) return reordering(self, from);
    CHECK(from.rows == self.rows && from.columns == self.columns);
    if (self.item == 1) {
      CHECK(from.item == 1);
      return [=] { std::memcpy(self.data, from.data, self.rows * self.columns); };
    }
    return [=] {
      for (uint64_t at = 0; at < self.rows * self.columns; ++at) self.set(at, from.get(at));
    };
  }
  if (name == "aten::mul_") {
    const Tensor factors = take_tensor(stack[1]);
    CHECK(factors.dimensions == 1 && factors.rows == self.columns);
    return [=] {
      for (uint64_t at = 0; at < self.rows * self.columns; ++at) {
        self.set(at, self.get(at) * factors.get(at % self.columns));
      }
    };
  }
  CHECK(name == "aten::sum" && take<List>(take<uint64_t>(stack[1])) == List{1});
  const Tensor sums = take_tensor(stack[4]);
  CHECK(sums.dimensions == 1 && sums.rows == self.rows);
  return [=] {
    for (uint64_t row = 0; row < self.rows; ++row) {
      uint64_t sum = 0;
      for (uint64_t at = 0; at < self.columns; ++at) sum += self.get(row * self.columns + at);
      sums.set(row, sum);
    }
  };
}

extern "C" {

int32_t torch_call_dispatcher(const char* name, const char*, uint64_t* stack, uint64_t) {
  const Tensor self = take_tensor(stack[0]);
  const Operator launched = operator_for(name, self, stack);
  if (++launches == failing_launch) return 1;
  if (!drops_after_failure || launches < failing_launch) stream.push_back(launched);
  stack[0] = pdkv::address_of(handle_for(self));
  return 0;
}

int32_t aoti_torch__reinterpret_tensor(void* handle, int64_t dimensions, const int64_t* sizes,
                                       const int64_t* strides, int64_t offset, void** view) {
  CHECK(handles.contains(handle));
  const Tensor& base = *static_cast<Tensor*>(handle);
  const auto rows = static_cast<uint64_t>(dimensions > 0 ? sizes[0] : 1);
  const auto columns = static_cast<uint64_t>(dimensions > 1 ? sizes[1] : 1);
  const auto first = static_cast<uint64_t>(offset);
  if (dimensions == 4) {
    const std::vector<uint64_t> elements = elements_of(sizes, strides);
    CHECK(offset >= 0 && first + std::ranges::max(elements) < base.rows);
    *view = handle_for({base.data + first * base.item, base.item, 0, 0, dimensions, elements});
    return 0;
  }
  CHECK(dimensions == 0 || static_cast<uint64_t>(strides[0]) == columns);
  CHECK(offset >= 0 && first + rows * columns <= base.rows);
  *view = handle_for({base.data + first * base.item, base.item, rows, columns, dimensions});
  return 0;
}

// Only quantising subtracts, and that is tested with the real torch.
int32_t aoti_torch_aten_subtract_Tensor(void*, void*, double, void**) { return 1; }

int32_t aoti_torch_delete_tensor_object(void* handle) {
  take_tensor(pdkv::address_of(handle));
  return 0;
}

int32_t torch_new_list_reserve_size(size_t, void** list) {
  *list = new List;
  return 0;
}

int32_t torch_list_push_back(void* list, uint64_t item) {
  static_cast<List*>(list)->push_back(item);
  return 0;
}

const char* torch_exception_get_what_without_backtrace() { return failure; }

}  // extern "C"

}  // namespace fake_torch
