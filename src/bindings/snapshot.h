#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "bindings.h"

namespace vitrify::bindings {

/// Tells in one pass over memory that some objects have not changed, without calling Python.
///
/// It keeps copies of the words that would change, and no reference. So whatever holds an object
/// must be watched before that object is: the first difference ends the pass, before a word of
/// something that was freed is read. The caller vouches that the first object is alive.
///
/// Each `watch` gives false if this release of Python or PyTorch hides what it would need.
class Snapshot {
 public:
  /// Its class, and the attributes that lie in it, rather than in its dictionary.
  bool watch_fields(nb::handle object);
  void watch_class_of(nb::handle object);
  /// Which dictionary holds its attributes.
  bool watch_dict_of(nb::handle object);
  /// The attributes of a class and of its bases.
  bool watch_class(nb::handle type);
  /// The keys and the values of a dictionary, or the items of a list or a tuple.
  bool watch_items(nb::handle container);
  /// A tensor's dtype, device, layout and need of a gradient.
  bool watch_tensor(nb::handle tensor);
  /// After that, where its elements are, and whether anything has asked to write to them.
  void watch_contents(nb::handle tensor);

  /// All that another has watched.
  void append(const Snapshot& other);
  /// Notes objects that what is watched holds, and so keeps alive for as long as this holds.
  void remember(const nb::tuple& objects);
  /// Those, or None if anything has changed.
  nb::object recall() const;

  /// The first of the `size()` places that differs, or -1.
  int64_t first_change() const;
  bool holds() const { return first_change() < 0; }
  size_t size() const { return places_.size(); }

 private:
  struct Place {
    const uint64_t* word;
    uint64_t copy;
  };

  void watch(const void* begin, size_t bytes);

  std::vector<Place> places_;
  std::vector<std::shared_ptr<const uint64_t>> flags_;  ///< Some places are these.
  std::vector<PyObject*> remembered_;
};

}  // namespace vitrify::bindings
