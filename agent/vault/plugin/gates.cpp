// SPDX-License-Identifier: Apache-2.0
// Takes untrusted calls through the library's gate. Whether there is anything to hide is asked
// as the program runs, so every path to such a call is covered, across files too.

#include <llvm/Transforms/Utils/BasicBlockUtils.h>

#include "vault.h"

using namespace llvm;

namespace memlego {
namespace {

// A call's arguments, then its result and the pointer that it calls, if it has those.
// Structures that are passed or returned in memory are copied, lest their surroundings show.
class Closure {
public:
  explicit Closure(CallInst &Call) : Call(Call), M(*Call.getModule()), DL(M.getDataLayout()) {
    SmallVector<Type *> Fields;
    for (unsigned I = 0; I < Call.arg_size(); I++)
      Fields.push_back(inMemory(I) ? inMemory(I) : Call.getArgOperand(I)->getType());
    Fields.push_back(hasResult() ? Call.getType() : Type::getInt8Ty(M.getContext()));
    if (!namedCallee(Call))
      Fields.push_back(Call.getCalledOperand()->getType());
    Layout = StructType::get(M.getContext(), Fields);
  }

  // Returns the result, or null.
  Value *callThroughGate(IRBuilder<> &B, bool Keeps) {
    AllocaInst *Local = makeLocal(*Call.getFunction(), Layout);
    Local->setAlignment(std::max(Local->getAlign(), Align(16)));
    B.CreateMemSet(Local, B.getInt8(0), DL.getTypeAllocSize(Layout), Local->getAlign());
    auto Field = [&](unsigned I) { return B.CreateStructGEP(Layout, Local, I); };
    for (unsigned I = 0; I < Call.arg_size(); I++) {
      if (Call.isByValArgument(I))
        copy(B, Field(I), Call.getArgOperand(I), I);
      else if (!inMemory(I))
        B.CreateStore(Call.getArgOperand(I), Field(I));
    }
    if (!namedCallee(Call))
      B.CreateStore(Call.getCalledOperand(), Field(Call.arg_size() + 1));
    callRuntime(B, "call", B.getVoidTy(), {makeThunk(), Local, describeSite(Keeps)});
    for (unsigned I = 0; I < Call.arg_size(); I++)
      if (inMemory(I) && !Call.isByValArgument(I))
        copy(B, Call.getArgOperand(I), Field(I), I);
    return hasResult() ? B.CreateLoad(Call.getType(), Field(Call.arg_size())) : nullptr;
  }

private:
  bool hasResult() const { return !Call.getType()->isVoidTy(); }

  Type *inMemory(unsigned I) const {
    if (Call.isByValArgument(I))
      return Call.getParamByValType(I);
    return Call.getAttributes().getParamStructRetType(I);
  }

  void copy(IRBuilder<> &B, Value *To, Value *From, unsigned I) const {
    B.CreateMemCpy(To, Align(1), From, Align(1), DL.getTypeAllocSize(inMemory(I)));
  }

  Function *makeThunk() const {
    auto *T = FunctionType::get(Type::getVoidTy(M.getContext()), Layout->getPointerTo(), false);
    auto *Thunk = Function::Create(T, GlobalValue::InternalLinkage, "memlego_vault.thunk", M);
    // The processor's features decide how vectors are passed.
    for (StringRef Name : {"target-cpu", "target-features", "min-legal-vector-width"})
      if (Call.getFunction()->hasFnAttribute(Name))
        Thunk->addFnAttr(Call.getFunction()->getFnAttribute(Name));
    Thunk->setHasUWTable();

    IRBuilder<> B(BasicBlock::Create(M.getContext(), "", Thunk));
    auto Field = [&](unsigned I) { return B.CreateStructGEP(Layout, Thunk->getArg(0), I); };
    auto Load = [&](unsigned I) { return B.CreateLoad(Layout->getElementType(I), Field(I)); };
    SmallVector<Value *> Arguments;
    for (unsigned I = 0; I < Call.arg_size(); I++)
      Arguments.push_back(inMemory(I) ? Field(I) : Load(I));
    Value *Callee = namedCallee(Call) ? Call.getCalledOperand() : Load(Call.arg_size() + 1);
    CallInst *Inner = B.CreateCall(Call.getFunctionType(), Callee, Arguments);
    Inner->setAttributes(Call.getAttributes());
    Inner->setCallingConv(Call.getCallingConv());
    if (hasResult())
      B.CreateStore(Inner, Field(Call.arg_size()));
    B.CreateRetVoid();
    return Thunk;
  }

  // A struct vault_site.
  Constant *describeSite(bool Keeps) const {
    std::vector<uint32_t> Site = {uint32_t(DL.getTypeAllocSize(Layout)), Keeps, 0};
    for (unsigned I = 0; I < Call.arg_size(); I++) {
      auto *Pointer = dyn_cast<PointerType>(Layout->getElementType(I));
      Type *To = Pointer && !Pointer->isOpaque() ? Pointer->getPointerElementType() : nullptr;
      if (!To || !To->isSized() || !hasPointers(To))
        continue;
      Site[2]++;
      Site.push_back(DL.getStructLayout(Layout)->getElementOffset(I));
      Site.push_back(DL.getTypeAllocSize(To));
    }
    return makeTable(M, Site);
  }

  CallInst &Call;
  Module &M;
  const DataLayout &DL;
  StructType *Layout;
};

} // namespace

static void gate(CallInst &Call, bool Keeps) {
  IRBuilder<> B(&Call);
  Value *Callee =
      namedCallee(Call) ? Constant::getNullValue(B.getInt8PtrTy()) : Call.getCalledOperand();
  Value *Needed = B.CreateIsNotNull(callRuntime(B, "needed", B.getInt32Ty(), Callee));
  Instruction *Gated, *Plain;
  SplitBlockAndInsertIfThenElse(Needed, &Call, &Gated, &Plain);
  BasicBlock *After = Call.getParent();
  Call.moveBefore(Plain);
  Call.setTailCall(false);

  B.SetInsertPoint(Gated);
  if (Value *Result = Closure(Call).callThroughGate(B, Keeps)) {
    PHINode *Either = PHINode::Create(Call.getType(), 2, "", &After->front());
    Call.replaceAllUsesWith(Either);
    Either->addIncoming(Result, Gated->getParent());
    Either->addIncoming(&Call, Plain->getParent());
  }
}

// After a longjmp(), the library wipes the frames that were jumped over.
static void watchLanding(CallInst &Setjmp) {
  IRBuilder<> B(&Setjmp);
  AllocaInst *Mark = makeLocal(*Setjmp.getFunction(), B.getInt64Ty());
  B.CreateStore(callRuntime(B, "mark", B.getInt64Ty(), {}), Mark, /*isVolatile=*/true);
  B.SetInsertPoint(Setjmp.getNextNode());
  callRuntime(B, "landed", B.getVoidTy(), B.CreateLoad(B.getInt64Ty(), Mark, /*isVolatile=*/true));
}

static Role roleOfCallee(const CallBase &Call, const List &L) {
  const GlobalValue *Callee = namedCallee(Call);
  if (!Callee)
    return Role::Untrusted;
  Role R = L.roleOf(Callee->getName());
  const GlobalObject *Behind = isa<GlobalAlias>(Callee) ? Callee->getAliaseeObject() : nullptr;
  return Behind ? std::max(R, L.roleOf(Behind->getName())) : R;
}

void gateCalls(Function &F, const List &L) {
  // Gating splits blocks, and a local that has left the first would no longer have a fixed place.
  for (Instruction &I : make_early_inc_range(drop_begin(F.getEntryBlock())))
    if (auto *Local = dyn_cast<AllocaInst>(&I); Local && Local->isStaticAlloca())
      Local->moveBefore(&F.getEntryBlock().front());

  for (CallBase *Site : callsIn(F)) {
    Role R = roleOfCallee(*Site, L);
    auto *Call = dyn_cast<CallInst>(Site);
    if (R < Role::Untrusted) {
      if (Call && Call->canReturnTwice() && namedCallee(*Call)->getName().endswith("setjmp"))
        watchLanding(*Call);
    } else if (!Call) {
      refuse(F, "expects exceptions from an untrusted call: build it with -fno-exceptions", Site);
    } else if (Call->isMustTailCall()) {
      refuse(F, "has an untrusted musttail call, after which nothing can be restored: "
                "make it a plain call", Call);
    } else if (Call->canReturnTwice()) {
      refuse(F, "calls an untrusted function that returns twice: take that off the list", Call);
    } else {
      forgetEffects(F);
      gate(*Call, R == Role::Keeps);
    }
  }
}

// Its address may reach code that has no gates, such as qsort(). That gets a wrapper's instead.
void wrapAddress(Function &Untrusted) {
  if (Untrusted.hasExternalWeakLinkage() || !isAddressTaken(Untrusted))
    return;
  if (Untrusted.isVarArg()) {
    refuse(Untrusted, "is untrusted and variadic, and its address is taken: "
                      "take that of a function of your own which calls it");
    return;
  }
  std::vector<CallBase *> Direct;
  Module &M = *Untrusted.getParent();
  for (Function &F : M)
    for (CallBase *Call : callsIn(F))
      if (namedCallee(*Call) == &Untrusted)
        Direct.push_back(Call);

  // One for the whole program, so that such pointers still compare equal.
  bool IsShared = !Untrusted.hasLocalLinkage();
  Function *Wrapper = Function::Create(
      Untrusted.getFunctionType(),
      IsShared ? GlobalValue::LinkOnceODRLinkage : GlobalValue::InternalLinkage,
      "memlego_vault.gated." + GlobalValue::dropLLVMManglingEscape(Untrusted.getName()), M);
  Wrapper->setAttributes(Untrusted.getAttributes());
  Wrapper->setCallingConv(Untrusted.getCallingConv());
  Wrapper->setHasUWTable();
  if (IsShared)
    Wrapper->setComdat(M.getOrInsertComdat(Wrapper->getName()));
  Untrusted.replaceUsesWithIf(Wrapper,
                              [](Use &U) { return !isa<BlockAddress, GlobalAlias>(U.getUser()); });
  for (CallBase *Call : Direct)
    Call->setCalledOperand(
        ConstantExpr::getBitCast(&Untrusted, Call->getCalledOperand()->getType()));
  IRBuilder<> B(BasicBlock::Create(M.getContext(), "", Wrapper));
  returnResult(B, forward(B, Untrusted));
}

} // namespace memlego
