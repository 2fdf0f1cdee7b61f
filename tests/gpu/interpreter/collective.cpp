// Control flow, barriers, and exchanges among the lanes of a warp.
#include "decoder.h"

namespace ptx {
namespace {

enum Shuffle : uint8_t { up, down, butterfly, indexed };

// Operands: result, whether the source was in range; value, lane, clamp and segment, members.
void shuffle(Warp& warp, const Instruction& instruction, Mask mask) {
  const uint32_t* values = warp.at(instruction.operands[2]);
  uint32_t results[lanes] = {}, in_range[lanes] = {};
  FOR_LANES(lane, mask) {
    const int self = static_cast<int>(lane), b = warp.at<int>(instruction.operands[3])[lane] & 31;
    const int c = warp.at<int>(instruction.operands[4])[lane], segment = c >> 8 & 31;
    const int bound = (self & segment) | (c & 31 & ~segment);
    const int sources[] = {self - b, self + b, self ^ b, (self & segment) | (b & ~segment)};
    int source = sources[instruction.mode];
    const bool valid = instruction.mode == up ? source >= bound : source <= bound;
    if (!valid) source = self;
    if (!((mask & warp.at(instruction.operands[5])[lane]) >> source & 1)) {
      fail_thread(warp.first_thread + lane, "shuffle from lane %d, which takes no part", source);
    }
    results[lane] = values[source];
    in_range[lane] = valid ? ~0U : 0;
  }
  blend(warp.at(instruction.operands[0]), results, mask);
  blend(warp.at(instruction.operands[1]), in_range, mask);
}

void vote(Warp& warp, const Instruction& instruction, Mask mask) {
  const Mask ayes = true_lanes(warp.at(instruction.operands[1]));
  FOR_LANES(lane, mask) {
    const Mask members = mask & warp.at(instruction.operands[2])[lane], ballot = ayes & members;
    const uint32_t all = ballot == members ? ~0U : 0, any = ballot ? ~0U : 0;
    const uint32_t results[] = {all, any, all | ~any, ballot};
    warp.at(instruction.operands[0])[lane] = results[instruction.mode];
  }
}

void warp_barrier(Warp& warp, const Instruction&, Mask mask) {
  if (mask != warp.alive) {
    fail_thread(warp.first_thread, "a barrier among part of a warp is not modelled");
  }
  warp.block->shared.warp_barrier(warp.first_thread / lanes);
}

void trap(Warp& warp, const Instruction&, Mask mask) {
  fail_thread(warp.first_thread + std::countr_zero(mask), "trap");
}

void decode_barrier(Decoder& decoder) {
  decoder.take("cta");
  decoder.take("aligned");
  if (!decoder.take("sync") || decoder.operand_count() != 1) decoder.refuse();
  if (decoder.take("warp")) {
    decoder.emit(warp_barrier, {}, {decoder.source(0, b32)}, Flow::members);
  } else {
    decoder.emit(nullptr, {}, {}, Flow::barrier);
  }
}

void decode_shuffle(Decoder& decoder) {
  const int mode = decoder.take_any({"up", "down", "bfly", "idx"});
  if (mode < 0 || !decoder.take("sync") || !decoder.take("b32")) decoder.refuse();
  const Value result = decoder.temporary(false), in_range = decoder.temporary(false);
  std::vector<Value> inputs;
  for (size_t i = 1; i <= 4; ++i) inputs.push_back(decoder.source(i, b32));
  decoder.emit(shuffle, {result, in_range}, inputs, Flow::members).mode = mode;
  const bool both = decoder.operand(0).kind == Operand::list;
  const Operand* targets = decoder.elements(0, both ? 2 : 1);
  decoder.assign(targets[0], result, b32);
  if (both) decoder.assign(targets[1], in_range, predicate);
}

void decode_vote(Decoder& decoder) {
  const int mode = decoder.take_any({"all", "any", "uni", "ballot"});
  if (mode < 0 || !decoder.take("sync")) decoder.refuse();
  const Value result = decoder.temporary(false);
  const std::vector<Value> inputs = {decoder.source(1, predicate), decoder.source(2, b32)};
  decoder.emit(vote, {result}, inputs, Flow::members).mode = mode;
  decoder.assign(result, decoder.take_type());
}

}  // namespace

bool decode_collective(Decoder& decoder) {
  const std::string_view name = decoder.name();
  if (name == "bra") {
    decoder.take("uni");
    const size_t target = decoder.label(decoder.operand(0));
    decoder.emit(nullptr, {}, {}, Flow::branch).immediate = static_cast<int64_t>(target);
  } else if (name == "ret" || name == "exit") {
    decoder.take("uni");
    decoder.emit(nullptr, {}, {}, Flow::exit);
  } else if (name == "trap") {
    decoder.emit(trap, {}, {});
  } else if (name == "bar" || name == "barrier") {
    decode_barrier(decoder);
  } else if (name == "shfl") {
    decode_shuffle(decoder);
  } else if (name == "vote") {
    decode_vote(decoder);
  } else {
    return false;
  }
  return true;
}

}  // namespace ptx
