// The builder's loads and stores.

#include <numeric>

#include "base/error.h"
#include "codegen/arithmetic.h"
#include "codegen/state.h"

namespace vitrify::codegen {
namespace {

llvm::Align alignment(const Pointer& pointer) { return llvm::Align(size_in_bytes(pointer.dtype)); }

/// The same address, seen as what memory holds: bytes for bools.
Pointer as_stored(Pointer pointer) {
  if (pointer.dtype == DType::Bool) pointer.dtype = DType::U8;
  return pointer;
}

Value to_stored(const Pointer& to, const Value& value) {
  expect(value && value.dtype == to.dtype, "a stored value has its pointer's dtype");
  expect(!to.read_only, "nothing is stored through a read-only pointer");
  return convert(value, as_stored(to).dtype);
}

/// How many lanes touch memory, if that is known now.
std::optional<int> known_count(const Value& active, int lanes) {
  if (!active) return lanes;
  expect(active.dtype == DType::I64 && active.lanes == 1, "a count of lanes is an int64 scalar");
  if (lanes == 1) return 1;
  const std::optional<int64_t> count = active.constant();
  if (!count) return std::nullopt;
  expect(*count >= 1 && *count <= lanes, "a count of active lanes is within its vector");
  return static_cast<int>(*count);
}

// Where there is no masked move, LLVM tests each lane in turn, and AVX2's masked store takes dozens
// of micro-operations on AMD's processors. In those cases a full vector branches to a plain move.

bool has_fast_masked_load(const Machine& machine, DType dtype) {
  return machine.masked_moves == Machine::MaskedMoves::All ||
         (machine.masked_moves == Machine::MaskedMoves::LoadsOfWords && size_in_bytes(dtype) >= 4);
}

Value zeros(const Pointer& pointer, int lanes) {
  return pointer.builder->constant(Scalar::integer(pointer.dtype, 0), lanes);
}

/// LLVM splits an odd count into powers of two, and touches nothing beyond it.
Value load_exactly(const Pointer& from, int count) {
  Builder::State& state = from.builder->state();
  llvm::LoadInst* load =
      state.ir.CreateAlignedLoad(state.type(from.dtype, count), from.raw, alignment(from));
  if (from.read_only) mark_invariant(load);
  return {from.builder, load, from.dtype, count};
}

/// The first `lanes` lanes of `value`, with zeros beyond its own.
Value resized(const Value& value, int lanes) {
  if (lanes == value.lanes) return value;
  std::vector<int> picks(lanes, value.lanes);
  std::iota(picks.begin(), picks.begin() + std::min(lanes, value.lanes), 0);
  return codegen::shuffle(value, value.builder->constant(Scalar::integer(value.dtype, 0)), picks);
}

/// Loads lane i, for i below `count`, from `offset(i)` elements past the pointer.
Value load_lanes(const Pointer& from, int lanes, int count,
                 const std::function<Value(int)>& offset) {
  if (lanes == 1) return load_exactly(from + offset(0), 1);
  Value result = zeros(from, lanes);
  for (int lane = 0; lane < count; ++lane) {
    const Value element = load_exactly(from + offset(lane), 1);
    result.raw = ir_of(result).CreateInsertElement(result.raw, element.raw, lane);
  }
  return result;
}

}  // namespace

Pointer Pointer::operator+(const Value& elements) const {
  expect(elements && is_integer(elements.dtype) && elements.lanes == 1,
         "a pointer steps by an integer scalar");
  if (elements.constant() == 0) return *this;
  Builder::State& state = builder->state();
  llvm::Value* count = convert(elements, DType::I64).raw;
  return {builder, state.ir.CreateGEP(state.stored_type(dtype), raw, count), dtype, read_only};
}

Pointer Pointer::operator+(int64_t elements) const { return *this + builder->index(elements); }

Value Builder::load(const Pointer& from, int lanes, const Value& active) {
  const Pointer source = as_stored(from);
  if (const std::optional<int> count = known_count(active, lanes)) {
    return convert(resized(load_exactly(source, *count), lanes), from.dtype);
  }
  const auto whole = [&] { return Values{load_exactly(source, lanes)}; };
  const auto masked = [&] {
    const Value rest = zeros(source, lanes);
    llvm::Value* mask = leading_lanes(active, lanes).raw;
    return Values{like(rest, state_->ir.CreateMaskedLoad(rest.raw->getType(), source.raw,
                                                         alignment(source), mask, rest.raw))};
  };
  const Values loaded = has_fast_masked_load(machine(), source.dtype)
                            ? masked()
                            : branch(equal(active, lanes), whole, masked);
  return convert(loaded[0], from.dtype);
}

void Builder::store(const Pointer& to, const Value& value, const Value& active) {
  const Value stored = to_stored(to, value);
  const auto leading = [&](int count) {
    state_->ir.CreateAlignedStore(resized(stored, count).raw, to.raw, alignment(to));
    return Values{};
  };
  const auto masked = [&] {
    llvm::Value* mask = leading_lanes(active, value.lanes).raw;
    state_->ir.CreateMaskedStore(stored.raw, to.raw, alignment(to), mask);
    return Values{};
  };
  if (const std::optional<int> count = known_count(active, value.lanes)) {
    leading(*count);
  } else if (machine().masked_moves == Machine::MaskedMoves::All) {
    masked();
  } else {
    branch(equal(active, value.lanes), [&] { return leading(value.lanes); }, masked);
  }
}

Value Builder::load_strided(const Pointer& from, const Value& stride, int lanes,
                            const Value& active) {
  if (stride.constant() == 1) return load(from, lanes, active);
  if (const std::optional<int> count = known_count(active, lanes)) {
    const auto offset = [&](int lane) { return stride * lane; };
    return convert(load_lanes(as_stored(from), lanes, *count, offset), from.dtype);
  }
  // Idle lanes read the first element again, which takes no branch.
  const auto offset = [&](int lane) { return select(active > lane, stride * lane, 0); };
  const Value loaded = load_lanes(as_stored(from), lanes, lanes, offset);
  return convert(select(leading_lanes(active, lanes), loaded, 0), from.dtype);
}

void Builder::store_strided(const Pointer& to, const Value& stride, const Value& value,
                            const Value& active) {
  if (stride.constant() == 1) {
    store(to, value, active);
  } else if (const std::optional<int> count = known_count(active, value.lanes)) {
    const Value stored = to_stored(to, value);
    for (int lane = 0; lane < *count; ++lane) {
      store(as_stored(to) + stride * lane, extract(stored, lane));
    }
  } else {
    scatter(to, iota(value.lanes) * convert(stride, DType::I64), value, active);
  }
}

// Scalar loads are as fast as the gather instructions on AMD's processors, and faster on those of
// Intel's whose microcode guards against Downfall.
Value Builder::gather(const Pointer& from, const Value& offsets, const Value& active) {
  const int lanes = offsets.lanes;
  const auto load_at = [&](const Value& places, int count) {
    return load_lanes(as_stored(from), lanes, count,
                      [&](int lane) { return extract(places, lane); });
  };
  if (const std::optional<int> count = known_count(active, lanes)) {
    return convert(load_at(offsets, *count), from.dtype);
  }
  const Value mask = leading_lanes(active, lanes);
  const Value loaded = load_at(select(mask, offsets, extract(offsets, 0)), lanes);
  return convert(select(mask, loaded, 0), from.dtype);
}

void Builder::scatter(const Pointer& to, const Value& offsets, const Value& value,
                      const Value& active) {
  const int lanes = std::max(offsets.lanes, value.lanes);
  const Value stored = splat(to_stored(to, value), lanes);
  const Value places = splat(convert(offsets, DType::I64), lanes);
  if (const std::optional<int> count = known_count(active, lanes)) {
    for (int lane = 0; lane < *count; ++lane) {
      store(as_stored(to) + extract(places, lane), extract(stored, lane));
    }
    return;
  }
  llvm::Value* addresses = state_->ir.CreateGEP(state_->stored_type(to.dtype), to.raw, places.raw);
  state_->ir.CreateMaskedScatter(stored.raw, addresses, alignment(to),
                                 leading_lanes(active, lanes).raw);
}

}  // namespace vitrify::codegen
