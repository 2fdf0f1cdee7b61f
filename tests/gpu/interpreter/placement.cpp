// Compilers emit thousands of virtual registers, which at 128 bytes each would not stay in cache.
#include "machine.h"

namespace ptx {
namespace {

struct Life {
  int block = -1;
  size_t last_use = 0;
  bool lasting = false;
};

std::vector<Life> find_lives(const Program& program, const std::vector<bool>& temporary) {
  const std::vector<Instruction>& code = program.instructions;
  std::vector<bool> is_target(code.size());
  for (const Instruction& instruction : code) {
    if (instruction.flow == Flow::branch) is_target[instruction.immediate] = true;
  }
  std::vector<Life> lives(temporary.size());
  int block = 0;
  for (size_t index = 0; index < code.size(); ++index) {
    const Instruction& instruction = code[index];
    block += is_target[index];
    const auto visit = [&](Value value, bool replaced) {
      Life& life = lives[value];
      if (life.block < 0 ? !replaced : life.block != block) life.lasting = true;
      life.block = block;
      life.last_use = index;
    };
    if (instruction.guard != no_value) visit(instruction.guard, false);
    for (int i = instruction.count; i-- > 0;) {
      const Value value = instruction.operands[i];
      visit(value, i < instruction.outputs && (instruction.guard == no_value || temporary[value]));
    }
  }
  return lives;
}

}  // namespace

void place_registers(Program& program, const std::vector<bool>& wide,
                     const std::vector<bool>& temporary) {
  std::vector<Life> lives = find_lives(program, temporary);
  std::vector<Value> offsets(wide.size(), no_value);
  std::vector<Value> free[2];
  const auto place = [&](Value value) {
    if (offsets[value] != no_value) return offsets[value];
    std::vector<Value>& pool = free[wide[value]];
    if (lives[value].lasting || pool.empty()) {
      offsets[value] = program.register_bytes;
      program.register_bytes += lanes * (wide[value] ? 8 : 4);
    } else {
      offsets[value] = pool.back();
      pool.pop_back();
    }
    return offsets[value];
  };
  for (Preset& preset : program.presets) preset.value = place(preset.value);
  for (size_t index = 0; index < program.instructions.size(); ++index) {
    Instruction& instruction = program.instructions[index];
    const Instruction original = instruction;
    const auto release = [&](Value value) {
      Life& life = lives[value];
      if (life.lasting || life.last_use != index) return;
      life.lasting = true;  // So that it is released once.
      free[wide[value]].push_back(offsets[value]);
    };
    for (int i = 0; i < original.count; ++i) instruction.operands[i] = place(original.operands[i]);
    if (original.guard != no_value) {
      instruction.guard = place(original.guard);
      release(original.guard);
    }
    for (int i = 0; i < original.count; ++i) release(original.operands[i]);
  }
}

}  // namespace ptx
