// SPDX-License-Identifier: Apache-2.0
#ifndef MEMLEGO_PLUGIN_LIST_H
#define MEMLEGO_PLUGIN_LIST_H

#include <llvm/ADT/StringRef.h>
#include <llvm/Support/Error.h>

#include <map>
#include <string>
#include <vector>

namespace memlego {

// Keeps is untrusted too.
enum class Role { Trusted, Sensitive, Untrusted, Keeps };

// The developer's list of functions, from the file that $MEMLEGO_VAULT names.
class List {
public:
  static llvm::Expected<List> read();

  // A name counts before any pattern, and a later pattern before an earlier one.
  Role roleOf(llvm::StringRef Name) const;
  bool distrusts(llvm::StringRef Name) const { return roleOf(Name) >= Role::Untrusted; }

  std::map<std::string, Role> Names;

private:
  llvm::Error parseLine(llvm::StringRef Line);

  std::vector<std::pair<std::string, Role>> Patterns;
};

} // namespace memlego

#endif
