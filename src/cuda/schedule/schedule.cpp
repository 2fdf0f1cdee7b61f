#include "cuda/schedule/schedule.h"

#include <array>
#include <bit>

#include "base/checked.h"

namespace vitrify::cuda {
namespace {

using checked::ceil_div;
using checked::round_up;

constexpr int block_threads = 256;
/// Eight 16-bit floats fill a chunk. More of a narrower type would only lengthen the code.
constexpr int widest_vector = 8;
/// A thread's copies of the body may cost this much together, which bounds its registers.
constexpr int most_vector_cost = 2400;
/// Threads that keep a multiprocessor busy while some wait for memory.
constexpr int64_t resident_threads = 1024;
/// Additions into one accumulator, beyond which more threads share a sum for the sake of rounding.
constexpr int64_t longest_run = 256;
/// With fewer trips for each thread, sharing a row costs more than it saves.
constexpr int64_t least_trips = 2;
/// The columns of attention's result that a warp's registers can hold.
constexpr int64_t most_value_columns = 128;
/// Copying one row of a slice takes as long as multiplying it by this many of the other side's.
constexpr int64_t copy_cost = 32;

constexpr std::array<TileSchedule, 4> tiles{
    {{128, 128, 2, 4}, {64, 64, 2, 2}, {16, 64, 1, 4}, {64, 16, 4, 1}}};

class Scheduler {
 public:
  Scheduler(Kernel source, const Target& target, const Integers& hints)
      : kernel_{std::move(source)}, target_(target), hints_(hints) {}

  ScheduledKernel run(fusion::Slots& slots, const std::vector<Buffer>& buffers) && {
    align_origins(slots);
    kernel_.slots = static_cast<int>(slots.buffers.size());
    kernel_.halts = std::ranges::any_of(kernel_.stores, [&](const Store& store) {
      return buffers[slots.buffers[store.access.slot]].kind == Buffer::Kind::Updated;
    });
    if (kernel_.as<form::Loops>()) {
      schedule_loops();
    } else if (kernel_.as<form::Sort>()) {
      kernel_.schedule = SortSchedule{};
      kernel_.threads = threads_for(length(kernel_.loop(Role::Key).extent) / 2);
    } else {
      const TileSchedule tile =
          kernel_.as<form::Attention>() ? choose_attention_tile() : choose_tile();
      kernel_.schedule = tile;
      kernel_.threads = tile.warp_rows * tile.warp_columns * warp_size;
      vectorize(kernel_.loop(Role::Column));
    }
    return std::move(kernel_);
  }

 private:
  int64_t length(const Extent& extent) const {
    return std::max<int64_t>(extent.evaluate(hints_), 1);
  }

  static int threads_for(int64_t items) {
    return static_cast<int>(
        std::bit_ceil<uint64_t>(std::clamp<int64_t>(items, warp_size, block_threads)));
  }

  /// Has each slot point at the start of a chunk, so that an offset shows its own alignment.
  void align_origins(fusion::Slots& slots) {
    const auto lead = [&](size_t slot) { return slots.origins[slot] & (chunk_bytes - 1); };
    const auto move = [&](Access& access) {
      access.offset += lead(access.slot) / size_in_bytes(access.dtype);
    };
    for (Access& access : kernel_.operands) move(access);
    for (Store& store : kernel_.stores) move(store.access);
    for (Instruction& step : kernel_.body) {
      if (auto* load = std::get_if<instruction::Load>(&step.operation)) move(load->access);
    }
    for (size_t slot = 0; slot < slots.origins.size(); ++slot) slots.origins[slot] -= lead(slot);
  }

  int body_cost() const {
    int cost = 0;
    for (const Instruction& step : kernel_.body) {
      const auto* apply = step.as<instruction::Apply>();
      cost += (apply ? info(apply->function).cost : 2) * (size_in_bytes(step.dtype) == 8 ? 3 : 1);
    }
    return cost;
  }

  /// Takes the widest vector along `loop` that some access can move whole.
  void vectorize(const Loop& loop) {
    kernel_.vector_variable = loop.variable;
    if (kernel_.has_range_along(loop)) return;
    const std::vector<Access> accesses = kernel_.accesses();
    for (int width = widest_vector; width > 1 && kernel_.width == 1; width /= 2) {
      const auto moves_whole = [&](const Access& access) {
        return access_width(access, loop, width) == width;
      };
      if (divide_exactly(loop.extent, width) && width * body_cost() <= most_vector_cost &&
          std::ranges::any_of(std::span(accesses).subspan(kernel_.operands.size()), moves_whole)) {
        kernel_.width = width;
      }
    }
  }

  /// Whether the largest of the tensors that are folded lies along the innermost reduced loop.
  bool reads_along_rows() const {
    const Loop& inner = kernel_.loops.back();
    int64_t most = 0;
    bool is_along = false;
    for (const Access& access : kernel_.accesses()) {
      int64_t elements = 1;
      for (const Loop& loop : kernel_.loops) {
        if (access.offset.depends_on(loop.variable)) elements *= length(loop.extent);
      }
      if (elements <= most) continue;
      most = elements;
      is_along = stride_along(access.offset, inner.variable) == 1;
    }
    return is_along;
  }

  void schedule_loops() {
    const Loop point = kernel_.loops_with(Role::Parallel).back();
    // One thread takes the whole of a range.
    const int64_t row = kernel_.reduced_range() ? 1 : length(kernel_.iterations({Role::Reduced}));
    LoopsSchedule schedule;
    const bool has_few_points = length(kernel_.iterations({Role::Parallel})) < warp_size;
    schedule.reducers_inside = row >= warp_size && (has_few_points || reads_along_rows());
    vectorize(schedule.reducers_inside ? kernel_.loops.back() : point);

    const int64_t points = length(kernel_.trips(Role::Parallel));
    const int64_t trips = length(kernel_.trips(Role::Reduced));
    const auto wants_more = [&](int reducers) {
      const bool is_scattered = schedule.reducers_inside && reducers < warp_size;
      return is_scattered || trips > longest_run * reducers ||
             points * reducers < resident_threads * target_.multiprocessors;
    };
    // Outside, a warp's threads still take neighbouring points.
    const int most = schedule.reducers_inside ? block_threads : block_threads / warp_size;
    while (schedule.reducers < most && row >= warp_size &&
           trips >= least_trips * schedule.reducers && wants_more(schedule.reducers)) {
      schedule.reducers *= 2;
    }
    kernel_.threads = threads_for(points * schedule.reducers);
    kernel_.schedule = schedule;
  }

  /// The one whose last wave of blocks ends soonest.
  TileSchedule choose_tile() const {
    const auto cost = [&](const TileSchedule& tile) {
      const int64_t blocks = length(kernel_.iterations({Role::Parallel})) *
                             ceil_div(length(kernel_.loop(Role::Row).extent), tile.rows) *
                             ceil_div(length(kernel_.loop(Role::Column).extent), tile.columns);
      return ceil_div(blocks, target_.multiprocessors) *
             (tile.rows * tile.columns + copy_cost * (tile.rows + tile.columns));
    };
    // The sums of the largest would not fit in registers at 64 bits.
    const bool is_wide = size_in_bytes(kernel_.operands[0].dtype) == 8;
    return std::ranges::min(std::span(tiles).subspan(is_wide ? 1 : 0), {}, cost);
  }

  TileSchedule choose_attention_tile() const {
    return attention_tile(target_, kernel_.operands[0].dtype, kernel_.loop(Role::Depth).extent,
                          kernel_.loop(Role::Column).extent, length(kernel_.loop(Role::Row).extent))
        .value();
  }

  ScheduledKernel kernel_;
  const Target& target_;
  const Integers& hints_;
};

}  // namespace

int head_chunks(DType dtype, int64_t depth) {
  return static_cast<int>(round_up(ceil_div(depth, chunk_length(dtype)), 2));
}

std::optional<TileSchedule> attention_tile(const Target& target, DType dtype, const Extent& depth,
                                           const Extent& columns, int64_t queries) {
  if (!depth.is_constant() || !columns.is_constant() || depth == 0 || dtype == DType::F64 ||
      depth.constant_term() > target.shared_bytes) {
    return std::nullopt;
  }
  const int64_t parts = ceil_div(columns.constant_term(), most_value_columns);
  const auto width = static_cast<int>(round_up(ceil_div(columns.constant_term(), parts), 16));
  const int key_pitch = row_pitch(head_chunks(dtype, depth.constant_term()));
  const int value_pitch = row_pitch(width / chunk_length(dtype));
  for (int warps = static_cast<int>(std::min<int64_t>(ceil_div(queries, 16), 4)); warps > 0;
       --warps) {
    for (int keys = is_half(dtype) ? 64 : 32; keys >= 16; keys /= 2) {
      // The queries, and two blocks of keys and values.
      if (16 * warps * key_pitch + 2 * keys * (key_pitch + value_pitch) <= target.shared_bytes) {
        return TileSchedule{16 * warps, width, warps, 1, keys};
      }
    }
  }
  return std::nullopt;
}

Plan make_plan(const Graph& graph, const Target& target, bool fuses) {
  return fusion::schedule_each<ScheduledKernel>(
      fusion::make_plan(graph,
                        {.fuses = fuses, .stores_narrow = true, .region_alignment = chunk_bytes}),
      [&](Kernel kernel, fusion::Slots& slots, const std::vector<Buffer>& buffers) {
        return Scheduler(std::move(kernel), target, graph.hints()).run(slots, buffers);
      });
}

}  // namespace vitrify::cuda
