#include "decoder.h"

#include <algorithm>
#include <cstring>

#include "lanewise.h"

namespace ptx {
namespace {

uint32_t reserve(uint32_t& used, const Variable& variable) {
  const uint32_t offset = (used + variable.alignment - 1) / variable.alignment * variable.alignment;
  used = offset + variable.size;
  return offset;
}

bool is_used(const Entry& entry, const Variable& variable) {
  for (const Statement& statement : entry.statements) {
    for (const Operand& operand : statement.operands) {
      if (operand.name == variable.name) return true;
    }
  }
  return false;
}

Kernel load_kernel(const Source& source, const Entry& entry, Decoder::Symbols symbols,
                   Program program) {
  Kernel kernel{.name = entry.name,
                .most_threads = entry.most_threads,
                .required_threads = entry.required_threads};
  std::vector<const Variable*> dynamic;
  for (const auto* variables : {&source.variables, &entry.variables}) {
    for (const Variable& variable : *variables) {
      if (variable.space == Space::parameter) {
        const uint32_t offset = reserve(kernel.parameter_bytes, variable);
        symbols[variable.name] = offset;
        kernel.parameters.push_back({offset, variable.size});
      } else if (variable.space == Space::local) {
        symbols[variable.name] = reserve(program.local_bytes, variable);
      } else if (variable.space == Space::shared && variable.size == 0) {
        dynamic.push_back(&variable);
      } else if (variable.space == Space::shared && is_used(entry, variable)) {
        symbols[variable.name] = reserve(kernel.static_shared_bytes, variable);
      }
    }
  }
  program.shared_start = kernel.static_shared_bytes;
  for (const Variable* variable : dynamic) reserve(program.shared_start, *variable);
  for (const Variable* variable : dynamic) symbols[variable->name] = program.shared_start;
  kernel.starts_early =
      std::ranges::count(entry.statements, "griddepcontrol.wait", &Statement::opcode) > 0;
  // A module's own tables may be read at any time.
  for (const Statement& statement : entry.statements) {
    if (kernel.starts_early && program.variables.empty() &&
        statement.opcode.starts_with("ld.global.nc"))
      fail("line %d: ptxas may move ld.global.nc to before griddepcontrol.wait", statement.line);
  }
  Decoder(entry, symbols, program).decode();
  kernel.program = std::make_shared<const Program>(std::move(program));
  return kernel;
}

}  // namespace

Module load(std::string_view text) {
  const Source source = parse(text);
  Program common;
  common.text = std::make_shared<const std::string>(text);
  Decoder::Symbols symbols;
  for (const Variable& variable : source.variables) {
    if (variable.space != Space::global) continue;
    Region& region = *common.variables.emplace_back(std::make_shared<Region>(0, variable.size));
    std::ranges::copy(variable.initial, region.host);
    region.define(0, region.size);
    symbols[variable.name] = region.address;
  }
  Module module{source.version, source.target, {}};
  for (const Entry& entry : source.entries) {
    module.kernels.push_back(load_kernel(source, entry, symbols, common));
  }
  return module;
}

Decoder::Decoder(const Entry& entry, const Symbols& symbols, Program& program)
    : entry_(entry), symbols_(symbols), program_(program) {}

void Decoder::decode() {
  std::vector<size_t> starts;
  for (const Statement& statement : entry_.statements) {
    starts.push_back(program_.instructions.size());
    decode(statement);
  }
  starts.push_back(program_.instructions.size());
  program_.instructions.push_back({.flow = Flow::exit, .line = 1});
  for (Instruction& instruction : program_.instructions) {
    if (instruction.flow == Flow::branch) instruction.immediate = starts[instruction.immediate];
  }
  place_registers(program_, wide_, temporary_);
}

void Decoder::decode(const Statement& statement) {
  statement_ = &statement;
  std::string_view rest = statement.opcode;
  name_ = rest.substr(0, rest.find('.'));
  modifiers_.clear();
  for (size_t dot; (dot = rest.find('.')) != std::string_view::npos;) {
    rest.remove_prefix(dot + 1);
    modifiers_.push_back(rest.substr(0, rest.find('.')));
  }
  guard_ = no_value;
  if (!statement.guard.name.empty()) guard_ = source({.name = statement.guard.name}, predicate);
  const bool known = decode_access(*this) || decode_bulk(*this) || decode_staging(*this) ||
                     decode_collective(*this) || decode_matrix(*this) || decode_conversion(*this) ||
                     decode_floating(*this) || decode_integer(*this);
  if (!known || !modifiers_.empty()) refuse();
}

void Decoder::refuse() const {
  fail("line %d: unknown instruction %s, or operands that are not modelled", statement_->line,
       statement_->opcode.c_str());
}

bool Decoder::take(std::string_view modifier) {
  const auto found = std::find(modifiers_.begin(), modifiers_.end(), modifier);
  if (found == modifiers_.end()) return false;
  modifiers_.erase(found);
  return true;
}

int Decoder::take_any(std::initializer_list<std::string_view> choices) {
  for (const std::string_view& choice : choices) {
    if (take(choice)) return static_cast<int>(&choice - choices.begin());
  }
  return -1;
}

Type Decoder::take_type() {
  for (const std::string_view modifier : modifiers_) {
    const Type type = type_named(modifier);
    if (type.kind && take(modifier)) return type;
  }
  refuse();
}

Type Decoder::peek_type() const {
  for (size_t i = modifiers_.size(); i-- > 0;) {
    if (const Type type = type_named(modifiers_[i]); type.kind) return type;
  }
  return {};
}

const Operand& Decoder::operand(size_t index) const {
  if (index >= operand_count()) refuse();
  return statement_->operands[index];
}

const Operand* Decoder::elements(size_t index, size_t count) const {
  const Operand& list = operand(index);
  if (list.kind != Operand::list && count == 1) return &list;
  if (list.parts.size() != count) refuse();
  return list.parts.data();
}

Value Decoder::add_value(bool wide, bool temporary) {
  wide_.push_back(wide);
  temporary_.push_back(temporary);
  return wide_.size() - 1;
}

Value Decoder::temporary(bool wide) { return add_value(wide, true); }

Value Decoder::carry() {
  if (carry_ == no_value) carry_ = add_value(false, false);
  return carry_;
}

Value Decoder::constant(uint64_t bits, bool wide) {
  const auto [entry, added] = constants_[wide].try_emplace(bits);
  if (added) {
    entry->second = add_value(wide, false);
    program_.presets.push_back({entry->second, Special::constant, wide, bits});
  }
  return entry->second;
}

Value Decoder::find_register(const std::string& name) {
  for (int index = statement_->scope; index >= 0; index = entry_.scopes[index].parent) {
    const auto declared = entry_.scopes[index].registers.find(name);
    if (declared == entry_.scopes[index].registers.end()) continue;
    const auto [entry, added] = registers_.try_emplace(&*declared);
    if (added) entry->second = add_value(declared->second, false);
    return entry->second;
  }
  return no_value;
}

Value Decoder::special(const std::string& name) {
  if (name == "WARP_SZ") return constant(lanes);
  constexpr std::pair<std::string_view, Special> known[] = {
      {"%tid.", Special::thread},      {"%ctaid.", Special::block},
      {"%ntid.", Special::block_size}, {"%nctaid.", Special::grid_size},
      {"%laneid", Special::lane},      {"%warpid", Special::warp}};
  for (const auto& [prefix, kind] : known) {
    const uint64_t axis = prefix.ends_with('.') ? name.back() - 'x' : 0;
    if (!name.starts_with(prefix) || axis > 2) continue;
    program_.presets.push_back({add_value(false, false), kind, false, axis});
    return program_.presets.back().value;
  }
  fail("line %d: unknown name %s", statement_->line, name.c_str());
}

size_t Decoder::label(const Operand& target) const {
  for (int index = statement_->scope; index >= 0; index = entry_.scopes[index].parent) {
    const auto found = entry_.scopes[index].labels.find(target.name);
    if (found != entry_.scopes[index].labels.end()) return found->second;
  }
  fail("line %d: unknown label %s", statement_->line, target.name.c_str());
}

Value Decoder::source(const Operand& from, Type type) {
  uint64_t bits = from.bits;
  switch (from.kind) {
    case Operand::integer:
      if (type == predicate) bits = bits ? ~0U : 0;
      if (type == f32 || type == f64) refuse();
      return constant(bits, type.wide());
    case Operand::float32:
      if (type == f64) bits = std::bit_cast<uint64_t, double>(std::bit_cast<float, uint32_t>(bits));
      return constant(bits, type.wide());
    case Operand::float64:
      if (type == f32) bits = std::bit_cast<uint32_t, float>(std::bit_cast<double>(bits));
      return constant(bits, type.wide());
    case Operand::list:
      if (from.parts.size() != 1) refuse();
      return source(from.parts[0], type);
    case Operand::address: refuse();
    case Operand::symbol: break;
  }
  Value value = find_register(from.name);
  if (value == no_value) {
    const auto symbol = symbols_.find(from.name);
    if (symbol != symbols_.end()) return constant(symbol->second + bits, type.wide());
    value = special(from.name);
  }
  if (bits != 0 || (type.wide() && !is_wide(value))) refuse();
  if (is_wide(value) && !type.wide()) {
    value = apply(lanewise([](uint64_t a) { return static_cast<uint32_t>(a); }), {value});
  }
  return from.negated ? apply(lanewise([](uint32_t a) { return ~a; }), {value}) : value;
}

Value Decoder::extended(Value value, Type type) {
  if (type.bits >= 32) return value;
  if (type.kind != 's') {
    return apply(lanewise([](uint32_t a, uint32_t mask) { return a & mask; }),
                 {value, constant((1U << type.bits) - 1)});
  }
  return apply(type.bits == 8 ? lanewise([](int32_t a) { return a << 24 >> 24; })
                              : lanewise([](int32_t a) { return a << 16 >> 16; }),
               {value});
}

Value Decoder::base(size_t index, int64_t& offset) {
  const Operand& address = operand(index);
  if (address.kind != Operand::address) refuse();
  offset = static_cast<int64_t>(address.bits);
  if (address.name.empty()) return constant(0, true);
  const Value value = find_register(address.name);
  return value != no_value ? value : source({.name = address.name}, b64);
}

Instruction& Decoder::emit(Handler handler, const std::vector<Value>& outputs,
                           const std::vector<Value>& inputs, Flow flow) {
  Instruction& instruction = program_.instructions.emplace_back();
  instruction.handler = handler;
  instruction.flow = flow;
  instruction.guard = guard_;
  instruction.guard_negated = statement_->guard.negated;
  instruction.line = statement_->line;
  instruction.outputs = outputs.size();
  for (const Value value : outputs) instruction.operands[instruction.count++] = value;
  for (const Value value : inputs) instruction.operands[instruction.count++] = value;
  return instruction;
}

Value Decoder::apply(Operation operation, std::initializer_list<Value> inputs, uint32_t mode) {
  if (!operation.handler) refuse();
  const Value result = temporary(operation.wide);
  emit(operation.handler, {result}, inputs).mode = mode;
  return result;
}

void Decoder::assign(const Operand& to, Value value, Type type) {
  if (to.name == "_") return;
  if (to.parts.size() == 1) return assign(to.parts[0], value, type);
  const Value target = to.kind == Operand::symbol ? find_register(to.name) : no_value;
  if (target == no_value || (is_wide(value) && !is_wide(target))) refuse();
  if (is_wide(target) && !is_wide(value)) {
    value = apply(type.kind == 's' ? lanewise([](int32_t a) { return int64_t{a}; })
                                   : lanewise([](uint32_t a) { return uint64_t{a}; }),
                  {value});
  }
  if (temporary_[value]) {
    Value* outputs = last().operands;
    Value* made = std::find(outputs, outputs + last().outputs, value);
    if (made != outputs + last().outputs) {
      *made = target;
      return;
    }
  }
  const Operation move = is_wide(value) ? lanewise([](uint64_t a) { return a; })
                                        : lanewise([](uint32_t a) { return a; });
  emit(move.handler, {target}, {value});
}

}  // namespace ptx
