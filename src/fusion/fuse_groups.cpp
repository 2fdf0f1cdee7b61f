#include <algorithm>

#include "fusion/fuser.h"
#include "fusion/layout.h"
#include "fusion/product.h"
#include "graph/build.h"
#include "graph/views.h"

namespace vitrify::fusion {
namespace {

/// A bound on a kernel's size, which keeps the compile time linear in the graph.
constexpr size_t most_members = 64;

}  // namespace

/// Has `value` written to `to`, and returns the group that does it.
int Fuser::write(Value value, const Placement& to) {
  Search search = find_producer(value);
  if (search.group == no_group) {
    note(value, search);
    const Shape shape = graph_.shape(value);
    search.group = start({.domain = shape, .order = order_of(graph_, shape, to.offset)}, value);
    search.alignment.index = generic_index(shape);
  }
  result_.groups[search.group].writes.push_back({value, search.alignment.index, to});
  return search.group;
}

/// Finds a group that can compute `value`, and makes it run after all else that `value` reads.
Fuser::Search Fuser::find_producer(Value value, const Objection& objection) {
  if (!policy_.fuses) return {};
  std::vector<int> candidates(sources_[value].begin(), sources_[value].end());
  std::ranges::sort(candidates, std::greater(), [&](int g) { return result_.groups[g].rank; });
  Search search;
  for (const int group : candidates) {
    Group& producer = result_.groups[group];
    const bool is_last = group == candidates.front();
    const std::optional<Alignment> at = align(graph_, result_, group, value);
    const char* remark = nullptr;
    const Product* own =
        producer.kind == Group::Kind::Product ? as_product(graph_[producer.members[0]]) : nullptr;
    if (own != nullptr && own->is_foreign()) {
      remark = "another library's kernel takes no epilogue";
    } else if (!at || !reads_in_step(graph_, result_, group, value, at->index)) {
      remark = "it reads other elements than the producer has in hand";
    } else if (!is_last && is_read_[group]) {
      remark = "another operand is computed after the producer is needed";
    } else if (producer.members.size() + producer.writes.size() >= most_members) {
      remark = "the producer's kernel is full";
    } else if (objection) {
      remark = objection(producer, *at);
    }
    if (remark == nullptr) {
      if (!is_last) producer.rank = next_rank_++;
      for (const int other : candidates) is_read_[other] = is_read_[other] || other != group;
      return {group, *at};
    }
    if (search.remark == nullptr) search.remark = remark;
  }
  return search;
}

void Fuser::note(Value value, const Search& search) {
  if (search.remark != nullptr) result_.remarks.push_back({value, search.remark});
}

/// Adds a group that runs after all others, and reads what `reader` does.
int Fuser::start(Group group, std::optional<Value> reader) {
  if (reader) {
    for (const int source : sources_[*reader]) is_read_[source] = true;
  }
  group.rank = next_rank_++;
  result_.groups.push_back(std::move(group));
  is_read_.push_back(false);
  return static_cast<int>(result_.groups.size()) - 1;
}

/// Adds a group that runs after all others, and keeps them from being moved behind it.
int Fuser::start_after_all(Group group) {
  is_read_.assign(is_read_.size(), true);
  return start(std::move(group));
}

void Fuser::fuse_into(int group, Value value, const Alignment& alignment) {
  result_.groups[group].members.push_back(value);
  result_.assignments[value].group = group;
  result_.assignments[value].index = alignment.index;
  place(value, {arena_buffer(graph_[value].type), alignment.offset}, {group});
}

void Fuser::place(Value value, const Placement& placement, std::set<int> writers) {
  result_.assignments[value].placement = placement;
  sources_[value] = std::move(writers);
  costs_[value] = load_cost;
}

Axes Fuser::inherited(Value value) const { return inherited_order(graph_, result_, value); }

Extent Fuser::offset_by(Value value, const Shape& strides) const {
  return dot(generic_index(graph_.shape(value)), strides);
}

Placement Fuser::allocate(Value value, const Axes& order) {
  return {arena_buffer(graph_[value].type), dense_offset(graph_.shape(value), order)};
}

Placement Fuser::allocate_row_major(const Type& type) {
  return {arena_buffer(type), dense_offset(type.shape, build::all_axes(type.rank()))};
}

int Fuser::arena_buffer(const Type& type) {
  return add_buffer({Buffer::Kind::Arena, 0, product(type.shape) * size_in_bytes(type.dtype)});
}

int Fuser::add_buffer(Buffer buffer) {
  result_.buffers.push_back(std::move(buffer));
  return static_cast<int>(result_.buffers.size()) - 1;
}

}  // namespace vitrify::fusion
