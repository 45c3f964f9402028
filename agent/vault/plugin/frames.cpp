// SPDX-License-Identifier: Apache-2.0
// A sensitive function becomes a body, which tells the library of its frame, and a wrapper,
// which wipes that frame once the body has returned.

#include <llvm/IR/DIBuilder.h>
#include <llvm/IR/InlineAsm.h>
#include <llvm/IR/InstIterator.h>
#include <llvm/IR/IntrinsicInst.h>
#include <llvm/Transforms/Utils/Local.h>

#include "vault.h"

using namespace llvm;

namespace memlego {

static const char *obstacle(const Function &F) {
  if (F.isVarArg())
    return "is variadic, and such arguments lie outside its frame: pass a va_list or an array";
  if (F.hasFnAttribute(Attribute::Naked))
    return "is naked, and so has no frame: list its caller";
  if (any_of(F.args(), [](const Argument &A) { return A.hasPassPointeeByValueCopyAttr(); }))
    return "takes a structure by value, which lies outside its frame: pass a pointer";
  if (!F.doesNotThrow())
    return "may be left by an exception: build it with -fno-exceptions";
  if (F.hasFnAttribute(Attribute::SafeStack) || F.hasFnAttribute(Attribute::SanitizeAddress) ||
      F.hasFnAttribute("split-stack"))
    return "would have its locals moved: build it without -fsanitize or -fsplit-stack";
  return nullptr;
}

static const char *obstacle(const Instruction &I) {
  if (auto *Local = dyn_cast<AllocaInst>(&I); Local && !Local->isStaticAlloca())
    return "has a frame of varying size: use a fixed array, or a registered buffer";
  auto *Call = dyn_cast<CallInst>(&I);
  if (!Call)
    return nullptr;
  StringRef Name = namedCallee(*Call) ? namedCallee(*Call)->getName() : "";
  if (Call->canReturnTwice() || Name == "llvm.eh.sjlj.setjmp")
    return "calls setjmp() or the like, and could be resumed while hidden: move that to its caller";
  if (Name == "swapcontext" || Name == "setcontext")
    return "switches stacks, and leaves its frame to other code: move that to its caller";
  if (Call->isMustTailCall())
    return "has a musttail call, which leaves no time to wipe its frame: make it a plain call";
  return nullptr;
}

static bool canProtect(const Function &F) {
  if (const char *Why = obstacle(F)) {
    refuse(F, Why);
    return false;
  }
  for (const Instruction &I : instructions(F)) {
    if (const char *Why = obstacle(I)) {
      refuse(F, Why, &I);
      return false;
    }
  }
  return true;
}

// The body has one more parameter: the place of the wrapper's return address.
static Function *splitOffBody(Function &F) {
  SmallVector<Type *> Parameters(F.getFunctionType()->params().begin(),
                                 F.getFunctionType()->params().end());
  Parameters.push_back(Type::getInt8PtrTy(F.getContext()));
  forgetEffects(F);
  F.addFnAttr("disable-tail-calls", "true");
  Function *Body = Function::Create(FunctionType::get(F.getReturnType(), Parameters, false),
                                    GlobalValue::InternalLinkage, F.getName() + ".sensitive",
                                    F.getParent());
  Body->setAttributes(F.getAttributes());
  Body->setCallingConv(F.getCallingConv());
  Body->setComdat(F.getComdat());
  Body->setPersonalityFn(F.hasPersonalityFn() ? F.getPersonalityFn() : nullptr);
  Body->setSubprogram(F.getSubprogram());
  F.setSubprogram(nullptr);
  Body->addFnAttr(Attribute::NoRedZone);
  Body->addFnAttr("frame-pointer", "all");

  Body->getBasicBlockList().splice(Body->begin(), F.getBasicBlockList());
  for (Argument &A : F.args())
    A.replaceAllUsesWith(Body->getArg(A.getArgNo()));
  for (User *U : make_early_inc_range(F.users())) {
    if (auto *Label = dyn_cast<BlockAddress>(U)) {
      Label->replaceAllUsesWith(BlockAddress::get(Body, Label->getBasicBlock()));
      Label->destroyConstant();
    }
  }

  IRBuilder<> B(BasicBlock::Create(F.getContext(), "", &F));
  Value *ReturnSlot = B.CreateIntrinsic(Intrinsic::addressofreturnaddress, {B.getInt8PtrTy()}, {});
  CallInst *Call = forward(B, *Body, ReturnSlot);
  callRuntime(B, "leave", B.getVoidTy(), ReturnSlot);
  returnResult(B, Call);
  return Body;
}

static bool isGivenAway(const Value &Address) {
  return any_of(Address.users(), [&](const User *U) {
    if (isa<BitCastInst, GetElementPtrInst>(U))
      return isGivenAway(*U);
    if (auto *Store = dyn_cast<StoreInst>(U))
      return Store->getValueOperand() == &Address;
    return !isa<LoadInst, MemIntrinsic, ICmpInst>(U);
  });
}

// Moves the locals that a callee could be given into one area, as struct vault_layout describes.
static void enter(Function &Body) {
  const DataLayout &DL = Body.getParent()->getDataLayout();
  std::vector<AllocaInst *> Locals;
  for (Instruction &I : Body.getEntryBlock())
    if (auto *Local = dyn_cast<AllocaInst>(&I); Local && isGivenAway(*Local))
      Locals.push_back(Local);

  std::vector<uint32_t> Layout = {uint32_t(Locals.size())};
  std::vector<uint64_t> Offsets;
  uint64_t End = Locals.size();
  Align Alignment(16);
  for (AllocaInst *Local : Locals) {
    uint64_t Size = *Local->getAllocationSizeInBits(DL) / 8;
    Offsets.push_back(alignTo(End, Local->getAlign()));
    Layout.insert(Layout.end(), {uint32_t(Offsets.back()), uint32_t(Size),
                                 hasPointers(Local->getAllocatedType())});
    End = Offsets.back() + Size + 1;
    Alignment = std::max(Alignment, Local->getAlign());
  }

  IRBuilder<> B(&Body.getEntryBlock().front());
  AllocaInst *Area = B.CreateAlloca(ArrayType::get(B.getInt8Ty(), End));
  Area->setAlignment(Alignment);
  Value *Bytes = B.CreatePointerCast(Area, B.getInt8PtrTy());
  // A buffer that is given out unfilled must not show what an earlier call left there.
  B.CreateMemSet(Bytes, B.getInt8(0), End, Alignment);
  callRuntime(B, "enter", B.getVoidTy(),
              {std::prev(Body.arg_end()), Bytes, makeTable(*Body.getParent(), Layout)});
  DIBuilder Debug(*Body.getParent(), false);
  for (auto [Local, Offset] : zip(Locals, Offsets)) {
    replaceDbgDeclare(Local, Area, Debug, DIExpression::ApplyOffset, Offset);
    Value *Place = B.CreateConstInBoundsGEP1_64(B.getInt8Ty(), Bytes, Offset);
    Local->replaceAllUsesWith(B.CreatePointerCast(Place, Local->getType()));
  }
  for (AllocaInst *Local : Locals)
    Local->eraseFromParent();
}

Function *protectFrame(Function &F) {
  if (!canProtect(F))
    return nullptr;
  Function *Body = splitOffBody(F);
  for (CallBase *Call : callsIn(*Body)) {
    // With these, a secret and a given buffer could share a slot.
    if (Call->isLifetimeStartOrEnd())
      Call->eraseFromParent();
    // At link time, inlining would bring in locals that the layout lacks.
    else if (!isa<IntrinsicInst>(Call))
      Call->setIsNoInline();
  }
  enter(*Body);
  return Body;
}

// A callee saves these registers in its own frame, which is not hidden. So they are zero for it,
// and what lives across the call is spilled to the body's frame.
void clearRegistersAtCalls(Function &Body) {
  auto *Nothing = FunctionType::get(Type::getVoidTy(Body.getContext()), false);
  StringRef Clobbers = "~{rbx},~{r12},~{r13},~{r14},~{r15},~{flags},~{memory}";
  StringRef Clear = "xorl %ebx, %ebx; xorl %r12d, %r12d; xorl %r13d, %r13d; xorl %r14d, %r14d; "
                    "xorl %r15d, %r15d";
  for (CallBase *Call : callsIn(Body)) {
    if (isa<IntrinsicInst>(Call))
      continue;
    IRBuilder<>(Call).CreateCall(InlineAsm::get(Nothing, Clear, Clobbers, true));
    if (!Call->isTerminator())
      IRBuilder<>(Call->getNextNode()).CreateCall(InlineAsm::get(Nothing, "", Clobbers, true));
  }
}

} // namespace memlego
