// SPDX-License-Identifier: Apache-2.0
// The vault's compiler plugin. The calls that it emits are in ../runtime/abi.h.
#ifndef MEMLEGO_PLUGIN_VAULT_H
#define MEMLEGO_PLUGIN_VAULT_H

#include <llvm/IR/IRBuilder.h>
#include <llvm/IR/Module.h>
#include <llvm/Support/Error.h>

#include <map>

namespace memlego {

// Keeps is untrusted too.
enum class Role { Trusted, Sensitive, Untrusted, Keeps };

// list.cpp. The developer's list of functions, from the file that $MEMLEGO_VAULT names.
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

// ir.cpp
void refuse(const llvm::Function &F, const llvm::Twine &Why, const llvm::Instruction *At = nullptr);
llvm::CallInst *callRuntime(llvm::IRBuilder<> &B, llvm::StringRef Name, llvm::Type *Result,
                            llvm::ArrayRef<llvm::Value *> Arguments);
llvm::Constant *makeTable(llvm::Module &M, llvm::ArrayRef<uint32_t> Words);
llvm::AllocaInst *makeLocal(llvm::Function &F, llvm::Type *T);
llvm::CallInst *forward(llvm::IRBuilder<> &B, llvm::Function &To,
                        llvm::ArrayRef<llvm::Value *> More = {});
void returnResult(llvm::IRBuilder<> &B, llvm::CallInst *Call);
void forgetEffects(llvm::Function &F);
bool hasPointers(llvm::Type *T);
bool isAddressTaken(const llvm::Value &V);
// The function, alias or ifunc that is called by name. Null for a pointer or inline assembly.
llvm::GlobalValue *namedCallee(const llvm::CallBase &Call);
std::vector<llvm::CallBase *> callsIn(llvm::Function &F);

// frames.cpp. Returns the function's new body, or null if it was refused.
llvm::Function *protectFrame(llvm::Function &F);
void clearRegistersAtCalls(llvm::Function &Body);

// gates.cpp
void wrapAddress(llvm::Function &Untrusted);
void gateCalls(llvm::Function &F, const List &L);

// startup.cpp
void requireListedNames(llvm::Module &M, const List &L);
void addStartup(llvm::Module &M, llvm::ArrayRef<llvm::GlobalValue *> Trusted);

} // namespace memlego

#endif
