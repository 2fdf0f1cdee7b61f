#include "cuda/emit/builder.h"

#include <llvm/Config/llvm-config.h>
#include <llvm/IR/InlineAsm.h>
#include <llvm/IR/IntrinsicsNVPTX.h>

#include <bit>
#include <numbers>

#include "base/error.h"
#include "codegen/backend.h"
#include "codegen/state.h"
#include "cuda/emit/libm.h"

namespace vitrify::cuda {

using codegen::Pointer;
using codegen::Value;
using codegen::Values;

namespace {

enum AddressSpace : unsigned { Global = 1, Shared = 3 };

/// The period of the widest swizzle.
constexpr int shared_alignment = 1024;

constexpr int most_parameter_bytes = 4096;
constexpr int map_bytes = 128;
constexpr int map_alignment = 64;

/// A held row leaves registers for so many threads, whose loads keep the memory busy.
constexpr int least_threads_if_held = 512;

int least_resident_blocks(const ScheduledKernel& kernel) {
  if (!kernel.maps.empty()) return kernel.tile().resident;
  const auto* loops = std::get_if<LoopsSchedule>(&kernel.schedule);
  return loops != nullptr && loops->holds_row ? std::max(least_threads_if_held / kernel.threads, 1)
                                              : 1;
}

llvm::Function* declare_kernel(llvm::Module& module, const ScheduledKernel& kernel, int symbols) {
  const int slots = kernel.slots;
  const int threads = std::max(kernel.threads, 1);
  const int resident = least_resident_blocks(kernel);
  if ((slots + OtherParameters + symbols) * 8 + std::ssize(kernel.maps) * map_bytes >
      most_parameter_bytes) {
    fail(ErrorKind::Unsupported, "a kernel on a GPU cannot take {} tensors", slots);
  }
  llvm::LLVMContext& context = module.getContext();
  std::vector<llvm::Type*> parameters(slots + OtherParameters,
                                      llvm::PointerType::get(context, Global));
  parameters.resize(parameters.size() + symbols, llvm::Type::getInt64Ty(context));
  const size_t first_map = parameters.size();
  parameters.resize(first_map + kernel.maps.size(), llvm::PointerType::get(context, 0));
  auto* function = llvm::Function::Create(
      llvm::FunctionType::get(llvm::Type::getVoidTy(context), parameters, false),
      llvm::Function::ExternalLinkage, codegen::kernel_symbol, module);
  function->setCallingConv(llvm::CallingConv::PTX_Kernel);
  function->setDoesNotThrow();
  function->setConvergent();
  for (size_t i = first_map; i < parameters.size(); ++i) {
    llvm::Type* bytes = llvm::ArrayType::get(llvm::Type::getInt8Ty(context), map_bytes);
    function->addParamAttr(i, llvm::Attribute::getWithByValType(context, bytes));
    function->addParamAttr(i,
                           llvm::Attribute::getWithAlignment(context, llvm::Align(map_alignment)));
  }
  // Told of no least number of resident blocks, ptxas may spill to fit in more.
#if LLVM_VERSION_MAJOR >= 21
  function->addFnAttr("nvvm.maxntid", std::to_string(threads));
  function->addFnAttr("nvvm.minctasm", std::to_string(resident));
#else
  for (const auto& [name, number] : {std::pair{"maxntidx", threads}, {"minctasm", resident}}) {
    llvm::Constant* value = llvm::ConstantInt::get(llvm::Type::getInt32Ty(context), number);
    module.getOrInsertNamedMetadata("nvvm.annotations")
        ->addOperand(llvm::MDNode::get(
            context, {llvm::ValueAsMetadata::get(function), llvm::MDString::get(context, name),
                      llvm::ValueAsMetadata::get(value)}));
  }
#endif
  return function;
}

char constraint_for(DType dtype) {
  if (dtype == DType::F32) return 'f';
  if (dtype == DType::F64) return 'd';
  return size_in_bytes(dtype) == 2 ? 'h' : size_in_bytes(dtype) == 4 ? 'r' : 'l';
}

DType integer_of(int bytes) {
  return bytes == 1 ? DType::U8 : bytes == 2 ? DType::I16 : bytes == 4 ? DType::I32 : DType::I64;
}

/// Such as "{$0, $1}".
std::string registers(size_t first, size_t count) {
  std::string text;
  for (size_t i = 0; i < count; ++i) text += fmt::format("{}${}", i > 0 ? ", " : "", first + i);
  return count > 1 ? "{" + text + "}" : text;
}

/// Such as ".v4.f32".
std::string vector_type(DType dtype, size_t count) {
  return fmt::format("{}.{}{}", count > 1 ? fmt::format(".v{}", count) : "",
                     is_float(dtype) ? 'f' : 'b', 8 * size_in_bytes(dtype));
}

/// Such as "f32.f16.f16".
std::string operand_types(Element element, DType sums) {
  return fmt::format("{}.{}.{}", is_float(sums) ? "f32" : "s32", name(element),
                     name(element == Element::U8 ? Element::S8 : element));
}

/// The elements in two chunks.
int step_depth(Element element) {
  return element == Element::TF32                              ? 8
         : element == Element::F16 || element == Element::BF16 ? 16
                                                               : 32;
}

}  // namespace

Builder::Builder(const ScheduledKernel& kernel, int symbols, DType index_dtype)
    : codegen::Builder(
          {.name = "PTX",
           .triple = "nvptx64-nvidia-cuda",
           .llvm_cpu = "sm_80",
           .llvm_features = "+ptx70",
           .has_fma = true,
           .saturates = true,
           .index_dtype = index_dtype,
           .directives = directives_for(kernel.instruction(), kernel.starts_early),
           .starts_early = kernel.starts_early},
          [&](llvm::Module& module) { return declare_kernel(module, kernel, symbols); }),
      slots_(kernel.slots),
      symbols_(symbols),
      has_narrow_results_(std::ranges::all_of(
          kernel.stores, [](const Store& store) { return is_half(store.access.dtype); })) {
  // The next kernel's blocks are placed once all of this one's have come here.
  if (kernel.starts_early) update("griddepcontrol.launch_dependents;", {});
}

void Builder::wait_for_earlier_kernels() {
  if (machine().starts_early) update("griddepcontrol.wait;", {});
}

Values Builder::ptx(const std::string& text, const std::vector<DType>& results,
                    const Values& arguments, Effects effects, size_t updated) {
  llvm::IRBuilder<>& ir = state().ir;
  std::string constraints;
  std::vector<llvm::Type*> outputs;
  for (const DType dtype : results) {
    constraints += {'=', constraint_for(dtype), ','};
    outputs.push_back(state().type(dtype));
  }
  std::vector<llvm::Type*> inputs;
  std::vector<llvm::Value*> raw;
  for (const Value& argument : arguments) {
    constraints += raw.size() < updated ? std::to_string(raw.size())
                                        : std::string(1, constraint_for(argument.dtype));
    constraints += ',';
    inputs.push_back(argument.raw->getType());
    raw.push_back(argument.raw);
  }
  if (effects == Effects::Memory) constraints += "~{memory},";
  if (!constraints.empty()) constraints.pop_back();
  llvm::Type* output = outputs.empty()      ? ir.getVoidTy()
                       : outputs.size() > 1 ? llvm::StructType::get(ir.getContext(), outputs)
                                            : outputs[0];
  llvm::CallInst* call =
      ir.CreateCall(llvm::InlineAsm::get(llvm::FunctionType::get(output, inputs, false), text,
                                         constraints, effects != Effects::None),
                    raw);
  call->setDoesNotThrow();
  if (effects == Effects::None) {
    call->setDoesNotAccessMemory();
    call->addFnAttr(llvm::Attribute::WillReturn);
  } else {
    call->setConvergent();
  }
  Values values;
  for (unsigned i = 0; i < results.size(); ++i) {
    values.push_back(
        {this, results.size() > 1 ? ir.CreateExtractValue(call, i) : call, results[i]});
  }
  return values;
}

Values Builder::update(const std::string& text, const Values& registers, const Values& others) {
  std::vector<DType> dtypes;
  for (const Value& each : registers) dtypes.push_back(each.dtype);
  Values arguments = registers;
  arguments.insert(arguments.end(), others.begin(), others.end());
  return ptx(text, dtypes, arguments, Effects::Memory, registers.size());
}

Pointer Builder::buffer(int slot, DType dtype, bool read_only) {
  return {this, state().function->getArg(slot), dtype, read_only};
}

Value Builder::size(int symbol) {
  llvm::Value* given = state().function->getArg(slots_ + OtherParameters + symbol);
  return to_index({this, given, DType::I64});
}

Value Builder::address_of(const Pointer& pointer) {
  return {this, state().ir.CreatePtrToInt(pointer.raw, state().type(DType::I64)), DType::I64};
}

void Builder::raise(Fault fault) {
  may_raise_ = true;
  const int bit = std::countr_zero(static_cast<uint32_t>(fault));
  for (const Pointer& word : {buffer(slots_ + FaultWords, DType::I32, false) + bit,
                              buffer(slots_ + Halted, DType::I32, false)}) {
    state().ir.CreateAlignedStore(number(1).raw, word.raw, llvm::Align(4), /*isVolatile=*/true);
  }
}

Value Builder::is_halted() {
  llvm::Value* word = state().ir.CreateAlignedLoad(state().type(DType::I32),
                                                   buffer(slots_ + Halted, DType::I32, false).raw,
                                                   llvm::Align(4), /*isVolatile=*/true);
  return not_equal(Value{this, word, DType::I32}, 0);
}

Value Builder::math(std::string_view function, const Values& arguments) {
  Values wide;
  for (const Value& argument : arguments) wide.push_back(convert(argument, DType::F64));
  return convert(emit_libm(function, wide), arguments[0].dtype);
}

Value Builder::convert_half(const Value& value, DType dtype) {
  // A shift widens a bfloat16.
  if (value.dtype == DType::BF16) return {};
  if (dtype == DType::F32) return ptx("cvt.f32.f16 $0, $1;", {dtype}, {value}, Effects::None)[0];
  // A lone conversion would go through the special function unit, which is four times slower.
  const Value pair = pack_pair(*element_of(dtype), value, constant(Scalar::real(DType::F32, 0)));
  const Value half = bit_cast(convert(pair, DType::I16), dtype);
  unrounded_[{half.raw, dtype}] = value;
  return half;
}

Value Builder::estimate_exp(const Value& x) {
  // The product's rounding costs at most 88 units in the last place, of float16's 8192.
  if (!has_narrow_results_) return {};
  return ptx("ex2.approx.f32 $0, $1;", {DType::F32}, {x * std::numbers::log2e}, Effects::None)[0];
}

Value Builder::estimate_reciprocal(const Value& x) {
  if (!has_narrow_results_) return {};
  return ptx("rcp.approx.ftz.f32 $0, $1;", {DType::F32}, {x}, Effects::None)[0];
}

Value Builder::thread() {
  return {this, state().ir.CreateIntrinsic(llvm::Intrinsic::nvvm_read_ptx_sreg_tid_x, {}, {}),
          DType::I32};
}

Value Builder::block() {
  return to_index({this,
                   state().ir.CreateIntrinsic(llvm::Intrinsic::nvvm_read_ptx_sreg_ctaid_x, {}, {}),
                   DType::I32});
}

Value Builder::blocks() {
  return to_index({this,
                   state().ir.CreateIntrinsic(llvm::Intrinsic::nvvm_read_ptx_sreg_nctaid_x, {}, {}),
                   DType::I32});
}

Value Builder::is_within(const Value& index, const Value& bound) {
  return {this, state().ir.CreateICmpULT(index.raw, bound.raw), DType::Bool};
}

Pointer Builder::table(const std::vector<int32_t>& numbers) {
  llvm::Module& module = state().product->module;
  llvm::Constant* contents = llvm::ConstantDataArray::get(module.getContext(), numbers);
  for (llvm::GlobalVariable& known : module.globals()) {
    if (known.hasInitializer() && known.getInitializer() == contents)
      return {this, &known, DType::I32, true};
  }
  // The module owns it.
  auto* array = new llvm::GlobalVariable(module, contents->getType(), true,
                                         llvm::GlobalValue::InternalLinkage, contents,
                                         fmt::format("table_{}", module.global_size()), nullptr,
                                         llvm::GlobalValue::NotThreadLocal, Global);
  array->setAlignment(llvm::Align(4));
  return {this, array, DType::I32, true};
}

// Narrow elements travel in words, since LLVM's vectors of bytes have been miscompiled.
Values Builder::load_vector(const Pointer& from, int count) {
  const int bytes = size_in_bytes(from.dtype);
  const int word_bytes = std::max(bytes, std::min(bytes * count, 4));
  const int words = bytes * count / word_bytes;
  const DType word = integer_of(word_bytes);
  llvm::LoadInst* load =
      state().ir.CreateAlignedLoad(state().type(word, words), from.raw, llvm::Align(bytes * count));
  if (from.read_only) codegen::mark_invariant(load);
  Values values;
  for (int i = 0; i < count; ++i) {
    const Value shifted = codegen::extract({this, load, word, words}, i * bytes / word_bytes) >>
                          (i * bytes % word_bytes * 8);
    const Value bits = convert(shifted, integer_of(bytes));
    values.push_back(from.dtype == DType::Bool ? not_equal(bits, 0) : bit_cast(bits, from.dtype));
  }
  return values;
}

Value Builder::round_together(const Value& low, const Value& high) {
  const auto first = unrounded_.find({low.raw, low.dtype});
  const auto second = unrounded_.find({high.raw, high.dtype});
  if (first == unrounded_.end() || second == unrounded_.end()) return {};
  return pack_pair(*element_of(low.dtype), first->second, second->second);
}

void Builder::store_vector(const Pointer& to, const Values& values) {
  const int bytes = size_in_bytes(to.dtype);
  const auto count = static_cast<int>(values.size());
  const int word_bytes = std::max(bytes, std::min(bytes * count, 4));
  const DType word = integer_of(word_bytes);
  Values words(bytes * count / word_bytes, constant(Scalar::integer(word, 0)));
  for (int i = 0; i < count; ++i) {
    if (const Value pair =
            i % 2 == 0 && i + 1 < count ? round_together(values[i], values[i + 1]) : Value()) {
      words[i++ / 2] = pair;
      continue;
    }
    Value bits =
        convert(to.dtype == DType::Bool ? values[i] : bit_cast(values[i], integer_of(bytes)), word);
    if (bytes == 2 && word_bytes > 2) bits = bits & 0xffff;
    Value& whole = words[i * bytes / word_bytes];
    whole = whole | (bits << (i * bytes % word_bytes * 8));
  }
  llvm::Value* vector = words[0].raw;
  if (words.size() > 1) {
    vector = llvm::PoisonValue::get(state().type(word, static_cast<int>(words.size())));
    for (size_t i = 0; i < words.size(); ++i)
      vector = state().ir.CreateInsertElement(vector, words[i].raw, i);
  }
  state().ir.CreateAlignedStore(vector, to.raw, llvm::Align(bytes * count));
}

Values Builder::load_shared(const SharedAddress& from, DType dtype, int count) {
  return ptx(fmt::format("ld.shared{} {}, [${}+{}];", vector_type(dtype, count),
                         registers(0, count), count, from.offset),
             std::vector(count, dtype), {from.base}, Effects::Memory);
}

void Builder::store_shared(const SharedAddress& to, const Values& values) {
  Values arguments = values;
  arguments.push_back(to.base);
  ptx(fmt::format("st.shared{} [${}+{}], {};", vector_type(values[0].dtype, values.size()),
                  values.size(), to.offset, registers(0, values.size())),
      {}, arguments, Effects::Memory);
}

Value Builder::shared_memory(int64_t bytes) {
  shared_bytes_ = std::max(shared_bytes_, bytes);
  llvm::Module& module = state().product->module;
  llvm::GlobalVariable* array = module.getNamedGlobal("shared_memory");
  if (array == nullptr) {
    // The module owns it.
    array =
        new llvm::GlobalVariable(module, llvm::ArrayType::get(state().type(DType::U8), 0), false,
                                 llvm::GlobalValue::ExternalLinkage, nullptr, "shared_memory",
                                 nullptr, llvm::GlobalValue::NotThreadLocal, Shared);
    array->setAlignment(llvm::Align(shared_alignment));
  }
  return ptx("cvt.u32.u64 $0, $1;", {DType::I32}, {address_of({this, array})}, Effects::None)[0];
}

void Builder::barrier() { ptx("bar.sync 0;", {}, {}, Effects::Memory); }

void Builder::forbid_unrolling() { update(R"(.pragma "nounroll";)", {}); }

// It only signals to a profiler, but ptxas moves nothing across it.
void Builder::forbid_interleaving() { update("pmevent 0;", {}); }

void Builder::copy_async(const SharedAddress& to, const Pointer& from, const Value& is_valid) {
  ptx(fmt::format("cp.async.cg.shared.global [$0+{}], [$1], 16, $2;", to.offset), {},
      {to.base, address_of(from), select(is_valid, number(chunk_bytes), 0)}, Effects::Memory);
}

void Builder::commit_copies() { ptx("cp.async.commit_group;", {}, {}, Effects::Memory); }

void Builder::wait_for_copies(int groups) {
  ptx(fmt::format("cp.async.wait_group {};", groups), {}, {}, Effects::Memory);
}

void Builder::in_one_lane(const std::function<void()>& body) {
  const Value is_chosen =
      ptx("{ .reg .pred chosen; elect.sync _|chosen, -1; selp.b32 $0, 1, 0, chosen; }",
          {DType::I32}, {}, Effects::Warp)[0];
  when(not_equal(is_chosen, 0), body);
}

void Builder::resize_registers(int count, bool borrows) {
  update(fmt::format("setmaxnreg.{}.sync.aligned.u32 {};", borrows ? "inc" : "dec", count), {});
}

void Builder::create_mbarrier(const Value& address, int arrivals) {
  update(fmt::format("mbarrier.init.shared::cta.b64 [$0], {};", arrivals), {}, {address});
}

void Builder::arrive_as_warp(const Value& mbarrier) {
  update(
      "{ .reg .pred chosen; elect.sync _|chosen, -1; "
      "@chosen mbarrier.arrive.shared::cta.b64 _, [$0]; }",
      {}, {mbarrier});
}

void Builder::arrive_and_announce(const Value& mbarrier, const Value& bytes) {
  update("mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], $1;", {}, {mbarrier, bytes});
}

void Builder::wait_for_phase(const Value& mbarrier, const Value& parity) {
  update(
      "{ .reg .pred ended; again: mbarrier.try_wait.parity.shared::cta.b64 ended, [$0], $1; "
      "@!ended bra again; }",
      {}, {mbarrier, parity});
}

// LLVM would copy a parameter whose address is taken, so the text names it.
Value Builder::address_of_map(int map) {
  return ptx(fmt::format("cvta.param.u64 $0, {}_param_{};", codegen::kernel_symbol,
                         slots_ + OtherParameters + symbols_ + map),
             {DType::I64}, {}, Effects::None)[0];
}

void Builder::prefetch_map(int map) {
  update("prefetch.tensormap [$0];", {}, {address_of_map(map)});
}

void Builder::copy_box(const Value& to, int map, const Values& coordinates, const Values& taps,
                       const Value& mbarrier) {
  Values arguments{to, address_of_map(map), mbarrier};
  for (const Values* more : {&coordinates, &taps})
    std::ranges::copy(*more, std::back_inserter(arguments));
  const std::string tap_list = registers(3 + coordinates.size(), taps.size());
  update(fmt::format(
             "cp.async.bulk.tensor.{}d.shared::cluster.global{}.mbarrier::complete_tx::bytes "
             "[$0], [$1, {}], [$2]{};",
             coordinates.size(), taps.empty() ? "" : ".im2col", registers(3, coordinates.size()),
             taps.empty()       ? ""
             : taps.size() == 1 ? ", {" + tap_list + "}"
                                : ", " + tap_list),
         {}, arguments);
}

Value Builder::shuffle(std::string_view mode, const Value& value, const Value& selector) {
  const int bytes = size_in_bytes(value.dtype);
  if (bytes < 4) return convert(shuffle(mode, convert(value, DType::I32), selector), value.dtype);
  if (bytes == 4) {
    return ptx(fmt::format("shfl.sync.{}.b32 $0, $1, $2, 31, -1;", mode), {value.dtype},
               {value, selector}, Effects::Warp)[0];
  }
  const Value bits = bit_cast(value, DType::I64);
  const Value low = convert(shuffle(mode, convert(bits, DType::I32), selector), DType::I64);
  const Value high = convert(shuffle(mode, convert(bits >> 32, DType::I32), selector), DType::I64);
  return bit_cast((high << 32) | (low & 0xffffffffLL), value.dtype);
}

Value Builder::shuffle_xor(const Value& value, int mask) {
  return shuffle("bfly", value, number(mask));
}

Value Builder::shuffle_from(const Value& value, const Value& source) {
  return shuffle("idx", value, source);
}

Values Builder::load_matrices(const SharedAddress& row, bool transposed, int count) {
  return ptx(fmt::format("ldmatrix.sync.aligned.m8n8.x{0}{1}.shared.b16 {2}, [${0}+{3}];", count,
                         transposed ? ".trans" : "", registers(0, count), row.offset),
             std::vector(count, DType::I32), {row.base}, Effects::Memory);
}

Values Builder::multiply_matrices(const MatrixInstruction& instruction, const Values& left,
                                  const Values& right, const Values& sums) {
  const bool is_sparse = instruction.kind == MatrixInstruction::Kind::Sparse;
  const DType dtype = sums[0].dtype;
  Values arguments = sums;
  arguments.insert(arguments.end(), right.begin(), right.end());
  arguments.insert(arguments.end(), left.begin(), left.end());
  const size_t first_left = 8 + right.size();
  return ptx(fmt::format("mma{}.sync.aligned.m16n8k{}.row.col.{}.{} {}, {}, {}, {}{};",
                         is_sparse ? ".sp::ordered_metadata" : "",
                         step_depth(instruction.element) * (is_sparse ? 2 : 1),
                         operand_types(instruction.element, dtype), is_float(dtype) ? "f32" : "s32",
                         registers(0, 4), registers(first_left, 4), registers(8, right.size()),
                         registers(4, 4), is_sparse ? fmt::format(", ${}, 0", first_left + 4) : ""),
             std::vector(4, dtype), arguments, Effects::Warp);
}

Value Builder::describe_tile(const Value& start, int chunks, int offset, int panel_bytes) {
  // In chunks: the address, the offset between panels, and that between groups of 8 rows.
  const uint64_t swizzle = chunks == 8 ? 1 : 2;
  const auto high = static_cast<uint32_t>(swizzle << 30 | uint64_t{8} * chunks);
  return ptx("mov.b64 $0, {$1, $2};", {DType::I64},
             {unsigned_div(start, chunk_bytes) +
                  (offset / chunk_bytes + (panel_bytes / chunk_bytes << 16)),
              number(static_cast<int32_t>(high))},
             Effects::None)[0];
}

Values Builder::begin_batch(const Values& registers) {
  return update("wgmma.fence.sync.aligned;", registers);
}

Values Builder::multiply_tiles(const MatrixInstruction& instruction, const Values& left,
                               const Value& right, const Values& sums, TileProduct how) {
  const int depth = step_depth(instruction.element);
  // Neither side is negated, and the left is never transposed.
  std::string flags = how.replaces_sums ? "0" : "1";
  if (is_float(sums[0].dtype)) flags += ", 1, 1";
  if (depth == 16 && left.size() == 1) flags += ", 0";
  if (depth == 16) flags += how.right_is_transposed ? ", 1" : ", 0";
  Values sides = left;
  sides.push_back(right);
  return update(
      fmt::format("wgmma.mma_async.sync.aligned.m64n{}k{}.{} {}, {}, ${}, {};", 2 * sums.size(),
                  depth, operand_types(instruction.element, sums[0].dtype),
                  registers(0, sums.size()), registers(2 * sums.size(), left.size()),
                  2 * sums.size() + left.size(), flags),
      sums, sides);
}

void Builder::commit_batch() { update("wgmma.commit_group.sync.aligned;", {}); }

Values Builder::wait_for_batches(const Values& sums, int batches) {
  return update(fmt::format("wgmma.wait_group.sync.aligned {};", batches), sums);
}

void Builder::publish_copies() { update("fence.proxy.async.shared::cta;", {}); }

Value Builder::pack_pair(Element element, const Value& low, const Value& high) {
  return ptx(fmt::format("cvt.rn.{}x2.f32 $0, $1, $2;", name(element)), {DType::I32}, {high, low},
             Effects::None)[0];
}

Value Builder::mul_add_pairs(Element element, const Value& a, const Value& b, const Value& c) {
  return ptx(fmt::format("fma.rn.{}x2 $0, $1, $2, $3;", name(element)), {DType::I32}, {a, b, c},
             Effects::None)[0];
}

Value Builder::mask_and_flip(const Value& bits, uint32_t mask, uint32_t flips) {
  return ptx(fmt::format("lop3.b32 $0, $1, {:#x}, {:#x}, 0x6a;", mask, flips), {DType::I32}, {bits},
             Effects::None)[0];
}

Value Builder::pick_bytes(const Value& low, const Value& high, const Value& selector) {
  return ptx("prmt.b32 $0, $1, $2, $3;", {DType::I32}, {low, high, selector}, Effects::None)[0];
}

Value Builder::larger(const Value& a, const Value& b) {
  return ptx("max.f32 $0, $1, $2;", {DType::F32}, {a, b}, Effects::None)[0];
}

Value Builder::undefined(DType dtype) {
  return {this, llvm::UndefValue::get(state().type(dtype)), dtype};
}

Value Builder::round_to_tf32(const Value& bits) {
  return ptx("cvt.rna.tf32.f32 $0, $1;", {DType::I32}, {bit_cast(bits, DType::F32)},
             Effects::None)[0];
}

Value Builder::exp2(const Value& x) {
  return ptx("ex2.approx.ftz.f32 $0, $1;", {DType::F32}, {x}, Effects::None)[0];
}

}  // namespace vitrify::cuda
