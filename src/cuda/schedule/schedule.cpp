#include "cuda/schedule/schedule.h"

#include <bit>

#include "base/checked.h"
#include "cuda/schedule/attention_tiles.h"
#include "cuda/schedule/tiles.h"
#include "fusion/product.h"

namespace vitrify::cuda {
namespace {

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
constexpr int64_t least_shared_row = 16;
/// What a thread may hold of a row: in trips, in the bytes that it loads, and in the cost of its
/// code.
constexpr int64_t most_held_trips = 9;
constexpr int64_t most_held_bytes = 256;
constexpr int64_t most_held_cost = 4000;

class Scheduler {
 public:
  Scheduler(Kernel source, const Target& target, const Integers& hints)
      : kernel_{std::move(source)}, target_(target), hints_(hints) {}

  /// If `inputs_are_steady`, no kernel of the program writes them.
  ScheduledKernel run(fusion::Slots& slots, const std::vector<Buffer>& buffers,
                      bool inputs_are_steady) && {
    align_origins(slots);
    kernel_.starts_early = target_.starts_kernels_early();
    kernel_.slots = static_cast<int>(slots.buffers.size());
    kernel_.halts = std::ranges::any_of(kernel_.stores, [&](const Store& store) {
      return buffers[slots.buffers[store.access.slot]].kind == Buffer::Kind::Updated;
    });
    if (kernel_.as<form::Loops>()) {
      schedule_loops();
    } else if (kernel_.as<form::Sort>()) {
      kernel_.schedule = SortSchedule{};
      kernel_.threads = threads_for(length(kernel_.loop(Role::Key).extent) / 2);
    } else if (fusion::attributes_of<LibraryProduct>(kernel_.as<op::Target>())) {
      kernel_.schedule = LibrarySchedule{};
      kernel_.starts_early = false;
    } else {
      kernel_.schedule = kernel_.as<form::Attention>() ? tile_for_attention() : tile_for_product();
      kernel_.threads = kernel_.tile().threads();
      vectorize(kernel_.loop(Role::Column));
      const Buffer& right = buffers[slots.buffers[kernel_.operands[1].slot]];
      if (kernel_.tile().is_bulk)
        plan_bulk_copies(inputs_are_steady && right.kind == Buffer::Kind::Input);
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
    const auto is_scattered = [&](const Store& store) {
      return !store.binds.empty() && !store.access.offset.depends_on(loop.variable);
    };
    if (kernel_.has_range_along(loop) || std::ranges::any_of(kernel_.stores, is_scattered)) return;
    const std::vector<Access> accesses = kernel_.accesses();
    // Neighbouring threads take neighbouring chunks of the largest tensor.
    const int widest = kernel_.as<form::Loops>() && size_in_bytes(largest_access().dtype) == 4
                           ? chunk_length(DType::F32)
                           : widest_vector;
    for (int width = widest; width > 1 && kernel_.width == 1; width /= 2) {
      const auto moves_whole = [&](const Access& access) {
        return access_width(access, loop, width) == width;
      };
      if (divide_exactly(loop.extent, width) && width * body_cost() <= most_vector_cost &&
          std::ranges::any_of(std::span(accesses).subspan(kernel_.operands.size()), moves_whole)) {
        kernel_.width = width;
      }
    }
  }

  /// The first of those with the most bytes.
  Access largest_access() const {
    return std::ranges::max(kernel_.accesses(), {}, [&](const Access& access) {
      int64_t bytes = size_in_bytes(access.dtype);
      for (const Loop& loop : kernel_.loops) {
        if (access.offset.depends_on(loop.variable)) bytes *= length(loop.extent);
      }
      return bytes;
    });
  }

  /// Whether the largest of the tensors that are folded lies along the innermost reduced loop.
  bool reads_along_rows() const {
    return stride_along(largest_access().offset, kernel_.loops.back().variable) == 1;
  }

  bool can_hold_row(int reducers) const {
    const std::optional<int64_t> all = kernel_.trips(Role::Reduced).constant();
    if (kernel_.find<instruction::Reduce>() < 0 || kernel_.reduced_range() || all.value_or(0) == 0)
      return false;
    int64_t bytes = 0;
    for (const Instruction& step : kernel_.body) {
      if (step.as<instruction::Load>())
        bytes += int64_t{kernel_.width} * std::max(size_in_bytes(step.dtype), 2);
    }
    const int64_t trips = checked::ceil_div(*all, reducers);
    return trips <= most_held_trips && trips * bytes <= most_held_bytes &&
           trips * kernel_.width * body_cost() <= most_held_cost;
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
    while (schedule.reducers < most && row >= least_shared_row &&
           trips >= least_trips * schedule.reducers && wants_more(schedule.reducers)) {
      schedule.reducers *= 2;
    }
    schedule.holds_row = can_hold_row(schedule.reducers);
    kernel_.threads = threads_for(points * schedule.reducers);
    kernel_.schedule = schedule;
  }

  int64_t typical_of(std::initializer_list<Role> roles) const {
    return typical(kernel_.iterations(roles), hints_);
  }

  int halves() const {
    return static_cast<int>(kernel_.iterations({Role::Reduced}).constant_term());
  }

  /// Those of the last two operands, for boxes of so many rows each, or else none.
  std::vector<TensorMap> find_maps(int first_rows, int second_rows) const {
    const auto matrix = [&](int operand, Role rows, Role depth, int count) {
      return map_matrix(kernel_.operands[operand], kernel_.loop(rows), kernel_.loop(depth), count);
    };
    std::optional<TensorMap> first;
    std::optional<TensorMap> second;
    if (kernel_.as<form::Attention>()) {
      first = kernel_.guards.empty() ? matrix(1, Role::Key, Role::Depth, first_rows) : std::nullopt;
      second = matrix(2, Role::Key, Role::Column, second_rows);
    } else {
      first = fusion::attributes_of<Convolution>(kernel_.as<op::Target>())
                  ? map_windows(kernel_, first_rows)
                  : matrix(0, Role::Row, Role::Depth, first_rows);
      second = matrix(1, Role::Column, Role::Depth, second_rows);
    }
    return first && second ? std::vector{*first, *second} : std::vector<TensorMap>{};
  }

  TileSchedule tile_for_product() const {
    return choose_tile(target_, kernel_.multiplication(),
                       {length(kernel_.iterations({Role::Parallel})), typical_of({Role::Row}),
                        typical_of({Role::Reduced, Role::Column}), typical_of({Role::Depth}),
                        kernel_.operands[0].dtype, !find_maps(1, 1).empty(), halves()});
  }

  TileSchedule tile_for_attention() const {
    using enum AttentionShape::Bias;
    const form::Attention& form = *kernel_.as<form::Attention>();
    const int query = kernel_.loop(Role::Row).variable;
    const int key = kernel_.loop(Role::Key).variable;
    const bool has_matrix = std::ranges::any_of(kernel_.body, [&](const Instruction& step) {
      const auto* load = step.as<instruction::Load>();
      return load && load->access.offset.depends_on(query) && load->access.offset.depends_on(key);
    });
    return attention_tile(target_,
                          {kernel_.operands[0].dtype, kernel_.loop(Role::Depth).extent,
                           kernel_.loop(Role::Column).extent,
                           length(kernel_.iterations({Role::Parallel})), typical_of({Role::Row}),
                           form.bias < 0 ? None
                           : has_matrix  ? QueriesAndKeys
                                         : Keys,
                           kernel_.loop(Role::Key).extent,
                           typical_keys(kernel_.loop(Role::Key).extent, hints_), form.causal,
                           !find_maps(1, 1).empty()})
        .value();
  }

  void plan_bulk_copies(bool has_steady_right) {
    auto& tile = std::get<TileSchedule>(kernel_.schedule);
    // A lane has two neighbouring sums, or eight of a piece. Pairs of float32 fill their sectors.
    const auto is_wide = [](const Store& store) { return size_in_bytes(store.access.dtype) > 2; };
    if (kernel_.width < widest_vector || std::ranges::all_of(kernel_.stores, is_wide) ||
        kernel_.block_columns() < piece_columns) {
      kernel_.width = std::min(kernel_.width, 2);
    }
    if (tile.keys > 0) {
      kernel_.maps = find_maps(tile.keys, tile.keys);
      return;
    }
    kernel_.maps = find_maps(tile.rows, kernel_.block_columns());
    tile.has_steady_right = has_steady_right && kernel_.starts_early;
    const std::optional<TensorMap> interleaved =
        map_interleaved(kernel_.operands[1], kernel_.loop(Role::Column), kernel_.loop(Role::Depth),
                        kernel_.block_columns());
    tile.is_interleaved = interleaved && kernel_.width == widest_vector;
    if (tile.is_interleaved) kernel_.maps[1] = *interleaved;
  }

  ScheduledKernel kernel_;
  const Target& target_;
  const Integers& hints_;
};

}  // namespace

Plan make_plan(const Graph& graph, const Target& target, bool fuses) {
  fusion::Plan<Kernel> plan = fusion::make_plan(graph, {.fuses = fuses,
                                                        .stores_narrow = true,
                                                        .region_alignment = chunk_bytes,
                                                        .spreads_updates = true});
  // The inputs of a region are other kernels' results.
  const bool is_flat = std::ranges::all_of(plan.steps, &fusion::Step<Kernel>::is_kernel);
  return fusion::schedule_each<ScheduledKernel>(
      std::move(plan),
      [&](Kernel kernel, fusion::Slots& slots, const std::vector<Buffer>& buffers) {
        return Scheduler(std::move(kernel), target, graph.hints()).run(slots, buffers, is_flat);
      });
}

}  // namespace vitrify::cuda
