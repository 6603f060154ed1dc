#include "pump/torch.h"

#include <algorithm>
#include <array>

#include "kernels/symbols.h"

namespace pdkv {
namespace {

// Torch 2.10, whose way of passing arguments this file follows. A later torch keeps to that way
// when it is given this number.
constexpr uint64_t kTorchInterface = (uint64_t{2} << 56) | (uint64_t{10} << 48);

constexpr uint64_t kNone = 0, kFalse = 0, kTrue = 1;

// An optional argument is a pointer to its value, which the dispatcher deletes.
uint64_t some(uint64_t value) { return address_of(new uint64_t(value)); }

}  // namespace

Strided Strided::dense(void* base, uint64_t offset, std::vector<int64_t> sizes) {
  std::vector<int64_t> strides(sizes.size(), 1);
  for (size_t axis = sizes.size() - 1; axis > 0; --axis) {
    strides[axis - 1] = strides[axis] * sizes[axis];
  }
  return {base, offset, std::move(sizes), std::move(strides)};
}

Result<Torch> Torch::in(const char* path) {
  const Symbols symbols(path);
  Torch torch;
  symbols.find("torch_exception_get_what_without_backtrace", torch.last_message_);
  if (symbols.find("torch_call_dispatcher", torch.dispatch_) &&
      symbols.find("aoti_torch__reinterpret_tensor", torch.reinterpret_) &&
      symbols.find("aoti_torch_aten_subtract_Tensor", torch.subtract_) &&
      symbols.find("aoti_torch_delete_tensor_object", torch.delete_tensor_) &&
      symbols.find("torch_new_list_reserve_size", torch.new_list_) &&
      symbols.find("torch_list_push_back", torch.push_back_)) {
    return torch;
  }
  return Error{ENOENT, std::string("torch's stable C interface is not in ") + path};
}

void Torch::index_select(View table, View index, View out) {
  if (failure_) return;
  run("aten::index_select", "out", {tensor(table), /*dim=*/0, tensor(index), tensor(out)});
}

void Torch::index_put(View table, View index, View values) {
  if (failure_) return;
  run("aten::index_put_", "",
      {tensor(table), list_of(some(tensor(index))), tensor(values), /*accumulate=*/kFalse});
}

void Torch::copy(View to, View from) {
  if (failure_) return;
  run("aten::copy_", "", {tensor(to), tensor(from), /*non_blocking=*/kTrue});
}

void Torch::zero(View view) {
  if (failure_) return;
  run("aten::zero_", "", {tensor(view)});
}

void Torch::multiply(View view, View factors) {
  if (failure_) return;
  run("aten::mul_", "Tensor", {tensor(view), tensor(factors)});
}

void Torch::sum_rows(View view, View out) {
  if (failure_) return;
  run("aten::sum", "IntList_out",
      {tensor(view), /*dim=*/some(list_of(1)), /*keepdim=*/kFalse, /*dtype=*/kNone, tensor(out)});
}

void Torch::copy(const Strided& to, const Strided& from) {
  if (failure_) return;
  run("aten::copy_", "", {tensor(to), tensor(from), /*non_blocking=*/kTrue});
}

void Torch::multiply(const Strided& view, const Strided& factors, const Strided& out) {
  if (failure_) return;
  run("aten::mul", "out", {tensor(view), tensor(factors), tensor(out)});
}

// The dispatcher's stack cannot pass the Scalar that every form of `add` takes. The stable
// interface has a function of its own only for subtracting, and that takes a factor.
Torch::Tensor Torch::add(const Strided& view, const Strided& terms) {
  if (failure_) return nullptr;
  const Tensor left = adopt(pointer(tensor(view))), right = adopt(pointer(tensor(terms)));
  void* sum = nullptr;
  if (!failure_) check(subtract_(left.get(), right.get(), /*alpha=*/-1, &sum), "aten::subtract");
  return sum ? adopt(sum) : nullptr;
}

void Torch::round(const Strided& view) {
  if (failure_) return;
  run("aten::round_", "", {tensor(view)});
}

void Torch::clamp(const Strided& view, View least, View most) {
  if (failure_) return;
  run("aten::clamp_", "Tensor", {tensor(view), some(tensor(least)), some(tensor(most))});
}

Torch::Value Torch::tensor(const Strided& view) {
  void* handle = nullptr;
  check(reinterpret_(view.base, std::ssize(view.sizes), view.sizes.data(), view.strides.data(),
                     static_cast<int64_t>(view.offset), &handle),
        "making a view");
  return address_of(handle);
}

Torch::Value Torch::tensor(View view) {
  const auto rows = static_cast<int64_t>(view.rows), columns = static_cast<int64_t>(view.columns);
  const std::array<int64_t, 2> sizes{rows, columns}, strides{columns ? columns : 1, 1};
  void* handle = nullptr;
  check(reinterpret_(view.base, (rows > 0) + (columns > 0), sizes.data(), strides.data(),
                     static_cast<int64_t>(view.offset), &handle),
        "making a view");
  return address_of(handle);
}

Torch::Value Torch::list_of(Value item) {
  void* list = nullptr;
  check(new_list_(1, &list), "making a list");
  if (list) check(push_back_(list, item), "making a list");
  return address_of(list);
}

// Each of these operators gives one tensor, in the place of its first argument.
void Torch::run(const char* name, const char* overload, std::initializer_list<Value> arguments) {
  if (failure_) return;
  std::array<Value, 5> stack{};
  std::ranges::copy(arguments, stack.begin());
  check(dispatch_(name, overload, stack.data(), kTorchInterface), name);
  if (!failure_) delete_tensor_(pointer(stack[0]));
}

void Torch::check(int32_t code, const char* doing) {
  if (code == 0 || failure_) return;
  const char* said = last_message_ ? last_message_() : nullptr;
  const std::string why = said ? said : "torch has logged the cause";
  const bool no_memory = why.find("out of memory") != std::string::npos;
  int kind = no_memory ? ENOMEM : EIO;
  if (!said) kind = kUnexplained;
  failure_ = Error{kind, std::string(doing) + " failed: " + why};
}

}  // namespace pdkv
