// SPDX-License-Identifier: Apache-2.0
// Two passes: one before the optimiser, so that listed functions survive it, and one after.

#include <llvm/ADT/Triple.h>
#include <llvm/Passes/PassBuilder.h>
#include <llvm/Passes/PassPlugin.h>
#include <llvm/Transforms/Utils/ModuleUtils.h>

#include "vault.h"

using namespace llvm;

namespace memlego {

static void keepApart(Module &M, const List &L) {
  requireListedNames(M, L);
  for (Function &F : M) {
    for (CallBase *Call : callsIn(F)) {
      const GlobalValue *Callee = namedCallee(*Call);
      if (!Callee || L.roleOf(Callee->getName()) == Role::Trusted)
        continue;
      Call->removeFnAttr(Attribute::AlwaysInline);
      // Or printf() might become a puts() that is not listed.
      Call->addFnAttr(Attribute::NoBuiltin);
    }
    Role R = L.roleOf(F.getName());
    if (R == Role::Trusted || F.isDeclaration())
      continue;
    F.removeFnAttr(Attribute::AlwaysInline);
    F.addFnAttr(Attribute::NoInline);
    // Or the loads from its parameters might move to its callers.
    if (R == Role::Sensitive && F.hasLocalLinkage())
      appendToCompilerUsed(M, &F);
  }
}

static void protect(Module &M, const List &L) {
  auto Functions = [&] { return SmallVector<Function *>(make_pointer_range(M)); };
  for (Function *F : Functions())
    if (L.distrusts(F->getName()))
      wrapAddress(*F);

  // A pointer to any other function, such as one from dlsym(), is untrusted.
  SmallVector<GlobalValue *> Trusted;
  for (GlobalValue &G : M.global_values())
    if (G.getValueType()->isFunctionTy() && isAddressTaken(G) && !L.distrusts(G.getName()))
      Trusted.push_back(&G);

  for (Function *F : Functions()) {
    if (F->isDeclarationForLinker())
      continue;
    if (L.roleOf(F->getName()) != Role::Sensitive) {
      gateCalls(*F, L);
    } else if (Function *Body = protectFrame(*F)) {
      gateCalls(*Body, L);
      clearRegistersAtCalls(*Body);
    }
  }
  addStartup(M, Trusted);
}

namespace {

struct Step : PassInfoMixin<Step> {
  Step(void (*Work)(Module &, const List &), std::shared_ptr<Optional<List>> Shared)
      : Work(Work), Shared(Shared) {}

  static bool isRequired() { return true; }

  PreservedAnalyses run(Module &M, ModuleAnalysisManager &) {
    if (Work == keepApart)
      *Shared = readFor(M);
    if (*Shared)
      Work(M, **Shared);
    return PreservedAnalyses::none();
  }

private:
  static Optional<List> readFor(Module &M) {
    Triple Target(M.getTargetTriple());
    Expected<List> L = List::read();
    if (!L)
      M.getContext().emitError("memlego-vault: " + toString(L.takeError()));
    else if (Target.getArch() != Triple::x86_64 || !Target.isOSLinux() || Target.isX32())
      M.getContext().emitError("memlego-vault: " + Target.str() +
                               " is not served: build for x86-64 Linux");
    else
      return *L;
    return None;
  }

  void (*Work)(Module &, const List &);
  std::shared_ptr<Optional<List>> Shared;
};

} // namespace

static void addPasses(PassBuilder &PB) {
  auto Shared = std::make_shared<Optional<List>>();
  PB.registerPipelineStartEPCallback(
      [=](ModulePassManager &PM, OptimizationLevel) { PM.addPass(Step(keepApart, Shared)); });
  PB.registerOptimizerLastEPCallback(
      [=](ModulePassManager &PM, OptimizationLevel) { PM.addPass(Step(protect, Shared)); });
}

} // namespace memlego

extern "C" PassPluginLibraryInfo llvmGetPassPluginInfo() {
  return {LLVM_PLUGIN_API_VERSION, "memlego-vault", "1", memlego::addPasses};
}
