// The driver's graphs, as far as they are chains.
#include <set>

#include "modules.h"

using namespace standin;

namespace {

struct KernelNode {
  Function* function;
  ptx::Extent grid, block;
  unsigned shared_bytes;
  void** arguments;
  void** extra;
};

struct Node {
  const Graph* graph;
  size_t position;
  Event* event;            // That which it records, if any.
  const Function* kernel;  // That which it launches, if any.
  bool follows_last;
  bool overlaps_last = false;
};

struct Executable {
  int device;
  const Graph* source;
  Graph work;
  std::map<size_t, Event*> events;
  std::set<size_t> overlapping;  // The kernels that start before the last has ended.
};

// Those of each graph that has not been destroyed.
std::map<const Graph*, std::deque<Node>>& nodes() {
  static auto* all = new std::map<const Graph*, std::deque<Node>>;
  return *all;
}

std::set<const Executable*>& executables() {
  static auto* all = new std::set<const Executable*>;
  return *all;
}

template <class Body>
int driver(const char* symbol, const Body& body) {
  return call(symbol, Interface::driver, body);
}

std::deque<Node>& nodes_of(const Graph* graph) {
  if (!nodes().contains(graph)) refuse(invalid_value, "no such graph");
  return nodes()[graph];
}

Executable& find(Executable* handle) {
  if (!executables().contains(handle)) refuse(invalid_value, "no such executable graph");
  if (handle->device != use_device()) refuse(invalid_value, "the graph belongs to another context");
  return *handle;
}

Work bind(const KernelNode& node) {
  if (node.extra) refuse(not_supported, "packed arguments are not modelled");
  return bind_kernel(node.function, node.grid, node.block, node.shared_bytes, node.arguments);
}

Work in_chain(uint32_t chain, Work work) {
  return [chain, work = std::move(work)] {
    state().options.chain = chain;
    try {
      work();
    } catch (...) {
      state().options.chain = 0;
      throw;
    }
    state().options.chain = 0;
  };
}

[[noreturn]] void refuse_other_shape() {
  refuse(not_supported, "only a chain of nodes is modelled");
}

Node* append(Graph* graph, Node* const* after, size_t count, Work work,
             const Function* kernel = nullptr) {
  std::deque<Node>& own = nodes_of(graph);
  if (count > 0 && (own.empty() || count > 1 || *after != &own.back())) refuse_other_shape();
  graph->push_back(std::move(work));
  return &own.emplace_back(Node{graph, graph->size() - 1, nullptr, kernel, count > 0});
}

}  // namespace

STANDIN_EXPORT int cuGraphCreate(Graph** graph, unsigned) {
  return driver(__func__, [&] { nodes()[*graph = new Graph]; });
}

STANDIN_EXPORT int cuGraphAddKernelNode_v2(Node** node, Graph* graph, Node* const* after,
                                           size_t count, const KernelNode* kernel) {
  return driver(__func__,
                [&] { *node = append(graph, after, count, bind(*kernel), kernel->function); });
}

STANDIN_EXPORT int cuGraphAddEventRecordNode(Node** node, Graph* graph, Node* const* after,
                                             size_t count, Event* event) {
  return driver(__func__, [&] { (*node = append(graph, after, count, {}))->event = event; });
}

STANDIN_EXPORT int cuGraphAddChildGraphNode(Node** node, Graph* graph, Node* const* after,
                                            size_t count, Graph* child) {
  return driver(__func__, [&] {
    *node = append(graph, after, count, [copy = *child] {
      for (const Work& work : copy) work();
    });
  });
}

// Only for a programmatic edge. Its kernels still run in turn, so the interpreter checks the wait.
STANDIN_EXPORT int cuGraphAddDependencies_v2(Graph* graph, Node* const* from, Node* const* to,
                                             const uint64_t* data, size_t count) {
  return driver(__func__, [&] {
    constexpr uint64_t programmatic = 0x010001;
    nodes_of(graph);
    if (count != 1 || !data || *data != programmatic || (*from)->position + 1 != (*to)->position)
      refuse_other_shape();
    if (!(*from)->kernel || !(*to)->kernel || (*to)->follows_last)
      refuse(invalid_value, "a programmatic edge is the only one between two kernels");
    if (!starts_early(*(*to)->kernel)) refuse(invalid_value, "the later kernel would not wait");
    (*to)->follows_last = (*to)->overlaps_last = true;
    ++state().counters.early_starts;
  });
}

STANDIN_EXPORT int cuGraphInstantiateWithFlags(Executable** executable, Graph* graph, uint64_t) {
  return driver(__func__, [&] {
    check_safe_from_capture();
    const std::deque<Node>& own = nodes_of(graph);
    for (const Node& node : own) {
      if (node.position > 0 && !node.follows_last) refuse_other_shape();
    }
    executables().insert(*executable = new Executable{use_device(), graph, *graph, {}, {}});
    for (const Node& node : own) {
      if (node.event) (*executable)->events[node.position] = node.event;
      if (node.overlaps_last) (*executable)->overlapping.insert(node.position);
    }
    ++state().counters.graphs;
  });
}

STANDIN_EXPORT int cuGraphExecKernelNodeSetParams_v2(Executable* handle, const Node* node,
                                                     const KernelNode* kernel) {
  return driver(__func__, [&] {
    Executable& executable = find(handle);
    nodes_of(executable.source);
    if (node->graph != executable.source || !node->kernel)
      refuse(invalid_value, "no such kernel node");
    executable.work[node->position] = bind(*kernel);
    ++state().counters.node_updates;
  });
}

STANDIN_EXPORT int cuGraphLaunch(Executable* handle, Stream* target) {
  return driver(__func__, [&] {
    const Executable& executable = find(handle);
    Stream& stream = stream_for_work(target);
    if (stream.capture) refuse(capture_unsupported, "a graph cannot be launched into a capture");
    static uint32_t chain = 0;
    for (size_t position = 0; position < executable.work.size(); ++position) {
      if (!executable.overlapping.contains(position)) ++chain;
      if (executable.events.contains(position)) {
        record_event(executable.events.at(position), stream);
      } else {
        enqueue(stream, in_chain(chain, executable.work[position]));
      }
    }
    ++state().counters.graph_launches;
  });
}

STANDIN_EXPORT int cuGraphDestroy(Graph* graph) {
  return driver(__func__, [&] {
    nodes_of(graph);
    nodes().erase(graph);
    delete graph;
  });
}

STANDIN_EXPORT int cuGraphExecDestroy(Executable* handle) {
  return driver(__func__, [&] {
    executables().erase(&find(handle));
    delete handle;
  });
}

STANDIN_EXPORT size_t standin_live_graphs() { return executables().size(); }
