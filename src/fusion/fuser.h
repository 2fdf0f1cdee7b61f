#pragma once

#include <functional>
#include <set>

#include "fusion/fuse.h"
#include "fusion/groups.h"
#include "fusion/legality.h"
#include "graph/analysis.h"

namespace vitrify::fusion {

/// In the units of the elementwise table.
inline constexpr int load_cost = 3;

/// The state of `fuse`'s walk, which three files share.
class Fuser {
 public:
  Fuser(const Graph& graph, const Policy& policy);
  Groups run();

 private:
  /// How a value is read.
  struct Demand {
    bool repeated = false;   ///< Some of its elements are read more than once.
    bool in_memory = false;  ///< A product reads it, through views at most.
  };
  struct Search {
    int group = no_group;
    Alignment alignment;
    const char* remark = nullptr;
  };
  using Objection = std::function<const char*(const Group&, const Alignment&)>;

  // fuse.cpp: the walk, and the values that kernels compute.
  void find_demands();
  void visit(Value value);
  void copy_for_broadcast(Value broadcast);
  bool is_awkward_to_broadcast(Value broadcast) const;
  bool belongs_to_reduction(Value value) const;
  void visit_elementwise(Value value);
  void visit_reduce(Value value, const op::Reduce& reduce);
  void visit_product(Value value);

  // fuse_memory.cpp: the values that are put together in memory, or updated there.
  void find_destinations();
  void visit_materialize(Value value);
  void visit_concat(Value value, const op::Concat& concat);
  void visit_pad(Value value, const op::Pad& pad);
  void visit_scatter(Value value);
  void visit_control(Value value);
  void write_outputs(Value value);
  void overwrite_inputs();
  Placement assembly_site(Value value, Value model);
  Value under_rearrangements(Value value) const;
  bool is_last_reader(Value scatter, Value value, size_t first_operand) const;

  // fuse_groups.cpp: starting groups, joining them, and finding room.
  int write(Value value, const Placement& to);
  Search find_producer(Value value, const Objection& objection = {});
  void note(Value value, const Search& search);
  int start(Group group, std::optional<Value> reader = std::nullopt);
  int start_after_all(Group group);
  void fuse_into(int group, Value value, const Alignment& alignment);
  void place(Value value, const Placement& placement, std::set<int> writers);
  Axes inherited(Value value) const;
  Extent offset_by(Value value, const Shape& strides) const;
  Placement allocate(Value value, const Axes& order);
  Placement allocate_row_major(const Type& type);
  int arena_buffer(const Type& type);
  int add_buffer(Buffer buffer);

  const Graph& graph_;
  Policy policy_;
  PerValue<Uses> uses_;
  PerValue<Demand> demands_;
  PerValue<std::set<int>> sources_;  ///< The groups whose results reading a value reads.
  PerValue<int> costs_;              ///< What reading one element costs.
  PerValue<std::vector<Placement>> outputs_;
  /// An output's memory, in which a value may be put together.
  PerValue<std::optional<Placement>> destinations_;
  /// For a scatter between an input and the output that overwrites it, that input's buffer.
  PerValue<std::optional<int>> updated_inputs_;
  /// New values of inputs that wait in the arena until nothing reads the old ones.
  std::vector<std::pair<Shape, Write>> overwrites_;
  Groups result_;
  std::vector<bool> is_read_;  ///< For each group, whether another depends on it.
  int next_rank_ = 0;
};

}  // namespace vitrify::fusion
