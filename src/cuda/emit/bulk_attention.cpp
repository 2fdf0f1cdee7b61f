// Flash attention on Hopper. Each warp group has 64 queries, in registers. A *step* takes one stage
// of the ring, which holds a block of keys and a block of values. Their rows lie in *panels*, each
// as deep as a box.
//
//   for each step
//     one lane has the copy engine fill the next stage
//     weights = the online softmax of queries * keys
//     sums = sums * decay + weights * values

#include "cuda/emit/epilogue.h"
#include "cuda/emit/ring.h"
#include "cuda/emit/softmax.h"
#include "cuda/schedule/tiles.h"

namespace vitrify::cuda {
namespace {

using codegen::Value;
using codegen::Values;

/// The depth of a matrix instruction, for 16-bit floats.
constexpr int step_length = 16;
constexpr int panel_length = box_pitch / 2;

class BulkAttentionEmitter {
 public:
  explicit BulkAttentionEmitter(const BodyEmitter& emitter)
      : builder_(emitter.builder()),
        kernel_(emitter.kernel()),
        tile_(kernel_.tile()),
        depth_(static_cast<int>(kernel_.loop(Role::Depth).extent.constant_term())),
        panel_bytes_(tile_.keys * box_pitch),
        key_bytes_(panels(DType::F16, depth_) * panel_bytes_),
        value_bytes_(panels(DType::F16, tile_.columns) * panel_bytes_),
        ring_(builder_, kernel_, key_bytes_ + value_bytes_, tile_.warp_rows),
        warp_(builder_.uniform_warp()),
        corner_(find_corner(emitter, builder_.block())),
        softmax_(corner_, warp_ * fragment_rows, fragment_rows),
        blocks_(convert(unsigned_div(softmax_.end() + (tile_.keys - 1), tile_.keys), DType::I32)) {}

  void run() {
    builder_.wait_for_earlier_kernels();
    Values state = softmax_.first_statistics();
    state.insert(state.begin(), tile_.sums(), builder_.constant(Scalar::real(DType::F32, 0)));
    state = builder_.branch(
        blocks_ > 0,
        [&] {
          fetch(builder_.number(0));
          load_queries();
          return take_all_keys(state);
        },
        [&] { return state; });
    DirectEpilogue(corner_, warp_ * fragment_rows, 1, tile_.keys / 2)
        .finish(softmax_.result(sums_of(state), statistics_of(state)));
  }

 private:
  static constexpr size_t statistics = 4;

  // The state is the sums, and then the statistics.
  Values sums_of(const Values& state) const { return part_of(state, 0, tile_.sums()); }
  Values statistics_of(const Values& state) const {
    return part_of(state, tile_.sums(), statistics);
  }
  static Values joined(Values first, const Values& second) {
    first.insert(first.end(), second.begin(), second.end());
    return first;
  }

  Value first_key(const Value& block) const { return builder_.to_index(block) * tile_.keys; }

  void fetch(const Value& step) const {
    const Ring::Use use = ring_.use(step);
    const auto copy = [&](int map, Role across, int offset, int bytes) {
      const BodyEmitter rows =
          corner_.batch.with(kernel_.loop(Role::Key).variable, first_key(step));
      for (int panel = 0; panel < bytes / panel_bytes_; ++panel) {
        ring_.copy(use, offset + panel * panel_bytes_, map,
                   rows.with(kernel_.loop(across).variable,
                             builder_.index(int64_t{panel} * panel_length)));
      }
    };
    builder_.when(equal(warp_, 0) & (step < blocks_), [&] {
      builder_.in_one_lane([&] {
        ring_.wait_until_free(use);
        ring_.announce(use, builder_.number(key_bytes_ + value_bytes_));
        copy(0, Role::Depth, 0, key_bytes_);
        copy(1, Role::Column, key_bytes_, value_bytes_);
      });
    });
  }

  /// As the left sides of matrix instructions.
  void load_queries() {
    const Access& access = kernel_.operands[0];
    const Value own = builder_.to_index((builder_.lane() & 3) * 2);
    const int variable = kernel_.loop(Role::Depth).variable;
    for (int first = 0; first < depth_ || first % step_length != 0; first += step_length / 2) {
      for (const BodyEmitter& row : softmax_.rows()) {
        codegen::Pointer pair = row.with(variable, own).address(access, {}, {{variable, first}});
        pair.dtype = DType::I32;
        queries_.push_back(first < depth_ ? builder_.load(pair) : builder_.number(0));
      }
    }
  }

  Values score(const Value& step) const {
    const size_t count = tile_.keys / 2;
    Values products = builder_.begin_batch(Values(count, builder_.undefined(DType::F32)));
    for (int first = 0; first < depth_; first += step_length) {
      const int offset = first / panel_length * panel_bytes_ + first % panel_length * 2;
      products = builder_.multiply_tiles(
          *tile_.instruction, part_of(queries_, first / 4, fragment_size),
          builder_.describe_tile(ring_.start_of(ring_.use(step)), bulk_chunks, offset), products,
          {.replaces_sums = first == 0});
    }
    builder_.commit_batch();
    return builder_.wait_for_batches(products, 0);
  }

  Values weigh(const Value& step, const Values& weights, Values sums) const {
    const Values all = builder_.begin_batch(joined(sums, weights));
    sums = sums_of(all);
    for (int key = 0; key < tile_.keys; key += step_length) {
      sums = builder_.multiply_tiles(
          *tile_.instruction, part_of(all, sums.size() + key / 4, fragment_size),
          builder_.describe_tile(ring_.start_of(ring_.use(step)), bulk_chunks,
                                 key_bytes_ + key * box_pitch, panel_bytes_),
          sums, {.right_is_transposed = true});
    }
    builder_.commit_batch();
    return builder_.wait_for_batches(sums, 0);
  }

  Values take_all_keys(const Values& start) const {
    return builder_.loop(
        builder_.number(0), blocks_, 1, start, [&](const Value& step, const Values& state) {
          builder_.forbid_unrolling();
          fetch(step + 1);
          ring_.wait(ring_.use(step));
          const OnlineSoftmax::Block block =
              softmax_.take(first_key(step), score(step), statistics_of(state));
          const Values sums = weigh(step, pack_weights(tile_.instruction->element, block.weights),
                                    softmax_.scaled(sums_of(state), block.decays));
          ring_.release(ring_.use(step));
          return joined(sums, block.statistics);
        });
  }

  Builder& builder_;
  const ScheduledKernel& kernel_;
  const TileSchedule& tile_;
  int depth_;
  int panel_bytes_;
  // Of a stage.
  int key_bytes_;
  int value_bytes_;
  Ring ring_;
  Value warp_;
  Corner corner_;
  OnlineSoftmax softmax_;
  Value blocks_;  ///< Of keys.
  Values queries_;
};

}  // namespace

void emit_bulk_attention(const BodyEmitter& emitter) { BulkAttentionEmitter(emitter).run(); }

}  // namespace vitrify::cuda
