// Flash attention on Hopper. Each warp group has 64 queries, and all of a block's share its keys. A
// *step* takes one stage of the ring, which holds a block of keys and a block of values. Their rows
// lie in *panels*, each as deep as a box.
//
//   for each step
//     one lane has the copy engine fill a later stage
//     weights = the online softmax of queries * keys
//     sums = sums * decay + weights * values
//
// Where the softmax overlaps, a step's last line runs during the softmax of the next.

#include "cuda/emit/epilogue.h"
#include "cuda/emit/ring.h"
#include "cuda/emit/softmax.h"
#include "cuda/schedule/attention_tiles.h"

namespace vitrify::cuda {
namespace {

using codegen::Value;
using codegen::Values;

/// The depth of a matrix instruction, for 16-bit floats.
constexpr int step_length = 16;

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
        blocks_(convert(unsigned_div(softmax_.end() + (tile_.keys - 1), tile_.keys), DType::I32)) {
    const int start = tile_.stages * (key_bytes_ + value_bytes_) + barrier_bytes;
    const int bytes = panels(DType::F16, depth_) * tile_.rows * box_pitch;
    queries_ = {builder_.shared_memory(start + bytes) + start, tile_.rows, bulk_chunks};
  }

  void run() {
    builder_.wait_for_earlier_kernels();
    Values state = softmax_.first_statistics();
    state.insert(state.begin(), tile_.sums(), builder_.constant(Scalar::real(DType::F32, 0)));
    state = builder_.branch(
        blocks_ > 0,
        [&] {
          for (int step = 0; step < ahead(); ++step) fetch(builder_.number(step));
          load_queries();
          return tile_.overlaps_softmax ? take_overlapped(state) : take_all_keys(state);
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

  /// By how many steps copies lead. The other stages hold values that are still to be weighed, and
  /// let the warp groups drift apart.
  int ahead() const {
    const int behind = (tile_.overlaps_softmax ? 2 : 1) + (tile_.warp_rows > group_warps ? 1 : 0);
    return std::max(tile_.stages - behind, 1);
  }

  Value first_key(const Value& block) const { return builder_.to_index(block) * tile_.keys; }

  void fetch(const Value& step) const {
    const Ring::Use use = ring_.use(step);
    const auto copy = [&](int map, Role across, const Value& first, int offset, int bytes) {
      const BodyEmitter rows =
          corner_.batch.with(kernel_.loop(Role::Key).variable, first_key(step));
      for (int panel = 0; panel < bytes / panel_bytes_; ++panel) {
        ring_.copy(use, offset + panel * panel_bytes_, map,
                   rows.with(kernel_.loop(across).variable, first + panel * panel_length));
      }
    };
    builder_.when(equal(warp_, 0) & (step < blocks_), [&] {
      builder_.in_one_lane([&] {
        ring_.wait_until_free(use);
        ring_.announce(use, builder_.number(key_bytes_ + value_bytes_));
        copy(0, Role::Depth, builder_.index(0), 0, key_bytes_);
        copy(1, Role::Column, corner_.column, key_bytes_, value_bytes_);
      });
    });
  }

  /// They stay out of registers. There, ptxas 12.8 to 13.0 overwrites them with the weights, if
  /// those are as many.
  void load_queries() {
    const Loop& query = kernel_.loop(Role::Row);
    for (int panel = 0; panel * panel_length < depth_; ++panel) {
      const auto locate = [&](const Value& row, const Value& chunk) {
        const Value position = chunk * chunk_length(DType::F16) + panel * panel_length;
        return TileCopy::Source{corner_.batch.with(kernel_.loop(Role::Depth).variable, position),
                                row, position < depth_};
      };
      TileCopy(corner_.batch, kernel_.operands[0], {}, query, queries_, locate)
          .start(builder_.number(panel * queries_.bytes()), corner_.row,
                 corner_.batch.index(query.extent), false);
    }
    builder_.commit_copies();
    builder_.wait_for_copies(0);
    builder_.publish_copies();
    builder_.barrier();
  }

  Values score(const Value& step) const {
    const size_t count = tile_.keys / 2;
    const Value own = queries_.start +
                      unsigned_div(warp_, group_warps) * (group_warps * fragment_rows * box_pitch);
    Values products = builder_.begin_batch(Values(count, builder_.undefined(DType::F32)));
    for (int first = 0; first < depth_; first += step_length) {
      const auto describe = [&](const Value& start, int panel_bytes) {
        return builder_.describe_tile(
            start, bulk_chunks, first / panel_length * panel_bytes + first % panel_length * 2);
      };
      products = builder_.multiply_tiles(*tile_.instruction, {describe(own, queries_.bytes())},
                                         describe(ring_.start_of(ring_.use(step)), panel_bytes_),
                                         products, {.replaces_sums = first == 0});
    }
    builder_.commit_batch();
    return products;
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
    return sums;
  }

  OnlineSoftmax::Block take(const Value& step, const Values& products, int later_batches,
                            const Values& state) const {
    return softmax_.take(first_key(step), builder_.wait_for_batches(products, later_batches),
                         statistics_of(state));
  }

  Values pack(const Values& weights) const {
    return pack_weights(tile_.instruction->element, weights);
  }

  /// The state also has the weights of the step before, and its decays.
  Values take_overlapped(const Values& start) const {
    const Value zero = builder_.number(0);
    const size_t pairs = tile_.keys / 4;
    const auto state_of = [&](const Values& sums, const OnlineSoftmax::Block& block) {
      return joined(joined(sums, block.statistics), joined(pack(block.weights), block.decays));
    };
    const auto weigh_last = [&](const Value& step, const Values& state) {
      return weigh(step - 1, part_of(state, start.size(), pairs),
                   softmax_.scaled(sums_of(state), part_of(state, start.size() + pairs, 2)));
    };
    fetch(builder_.number(ahead()));
    ring_.wait(ring_.use(zero));
    const Values last = builder_.loop(
        builder_.number(1), blocks_, 1, state_of(sums_of(start), take(zero, score(zero), 0, start)),
        [&](const Value& step, const Values& state) {
          builder_.forbid_unrolling();
          fetch(step + ahead());
          ring_.wait(ring_.use(step));
          const Values products = score(step);
          const Values sums = weigh_last(step, state);
          OnlineSoftmax::Block block = take(step, products, 1, state);
          // The weights pass through the wait, so that they are made before it.
          const Values all = builder_.wait_for_batches(joined(sums, block.weights), 0);
          block.weights = part_of(all, sums.size(), block.weights.size());
          ring_.release(ring_.use(step - 1));
          return state_of(sums_of(all), block);
        });
    return joined(builder_.wait_for_batches(weigh_last(blocks_, last), 0), statistics_of(last));
  }

  Values take_all_keys(const Values& start) const {
    return builder_.loop(
        builder_.number(0), blocks_, 1, start, [&](const Value& step, const Values& state) {
          builder_.forbid_unrolling();
          fetch(step + ahead());
          ring_.wait(ring_.use(step));
          const OnlineSoftmax::Block block = take(step, score(step), 0, state);
          const Values sums = builder_.wait_for_batches(
              weigh(step, pack(block.weights), softmax_.scaled(sums_of(state), block.decays)), 0);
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
  Value blocks_;        ///< Of keys.
  SharedTile queries_;  ///< Their first panel.
};

}  // namespace

void emit_bulk_attention(const BodyEmitter& emitter) { BulkAttentionEmitter(emitter).run(); }

}  // namespace vitrify::cuda
