#pragma once

#include <map>
#include <memory>
#include <vector>

#include "base/fork.h"
#include "compiler/compile.h"
#include "deploy/encoding.h"
#include "deploy/segments.h"
#include "deploy/signature.h"
#include "deploy/site.h"

/// What all the sessions of a model share: its code and its weights.
namespace vitrify::deploy {

/// An entry's machine code.
struct Code {
  std::vector<Segment> segments;
  std::vector<std::shared_ptr<const runtime::Program>> programs;  ///< By segment.
  CompileReport report;
  size_t slots = 0;
};

/// One set of weights. A call holds on to it, so a refit need not wait for calls.
struct Weights {
  /// An entry with its weights.
  struct Bound {
    std::shared_ptr<const Code> code;                ///< Null until it is needed.
    std::vector<const void*> slots;                  ///< Null for all but the stored tensors.
    std::vector<std::vector<const void*>> prepared;  ///< By segment.
  };

  Arrays tensors;  ///< With the first values of the state.
  /// By the transform and its sources, so that entries share them.
  std::map<std::pair<Digest, std::vector<std::string>>, std::shared_ptr<const runtime::Memory>>
      prepared;
  /// On a GPU, its copies of the tensors that calls read as they are.
  std::map<std::string, std::shared_ptr<const runtime::Memory>> resident;
  std::vector<Bound> entries;
};

class Loaded {
 public:
  Loaded(file::Archive archive, std::shared_ptr<Site> site);

  Site& site() const { return *site_; }
  /// Its tensors are in the weights.
  const file::Archive& archive() const { return archive_; }
  const Signature& signature(size_t entry) const { return signatures_.at(entry); }
  const std::set<std::string>& state_names() const { return state_names_; }

  std::shared_ptr<const Weights> weights() const;
  /// The same, once an entry has been compiled.
  std::shared_ptr<const Weights> weights_with(size_t entry, int threads);

  /// Replaces the tensors that `change` gives, and prepares whatever is made from them. `publish`
  /// is then given them, with the function that makes calls see them.
  using Publish = std::function<void(const Arrays& changed, const std::function<void()>& commit)>;
  void replace(const std::function<Arrays(const Arrays& old)>& change, const Publish& publish,
               int threads);

 private:
  /// Prepares what the compiled entries lack, and finds their addresses.
  std::shared_ptr<const Weights> bind(Weights next, int threads) const;
  /// Where kernels find a tensor. `copy` holds that memory, if it is not the host's.
  const void* make_reachable(const file::Array& tensor, runtime::Device& device,
                             std::shared_ptr<const runtime::Memory>& copy) const;
  void store(std::shared_ptr<const Weights> next);

  std::shared_ptr<Site> site_;
  file::Archive archive_;
  std::vector<Signature> signatures_;
  std::set<std::string> state_names_;
  AbandonableMutex changing_;  ///< Taken before a session's lock.
  /// An atomic `shared_ptr` has a lock too, which a fork could find held.
  mutable BriefMutex reading_;
  std::shared_ptr<const Weights> weights_;
};

}  // namespace vitrify::deploy
