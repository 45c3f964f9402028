// SPDX-License-Identifier: Apache-2.0
// Small questions about IR, and small pieces of it.

#include <llvm/IR/DiagnosticInfo.h>
#include <llvm/IR/InstIterator.h>

#include "vault.h"

using namespace llvm;

namespace memlego {

void refuse(const Function &F, const Twine &Why, const Instruction *At) {
  std::string Message = ("memlego-vault: '" + F.getName() + "' " + Why).str();
  F.getContext().diagnose(
      DiagnosticInfoUnsupported(F, Message, At ? At->getDebugLoc() : DebugLoc()));
}

CallInst *callRuntime(IRBuilder<> &B, StringRef Name, Type *Result, ArrayRef<Value *> Arguments) {
  SmallVector<Value *> Values;
  SmallVector<Type *> Types;
  for (Value *V : Arguments) {
    Values.push_back(V->getType()->isPointerTy() ? B.CreatePointerCast(V, B.getInt8PtrTy()) : V);
    Types.push_back(Values.back()->getType());
  }
  // Lazy binding would save every register on the stack.
  auto Attributes = AttributeList::get(B.getContext(), AttributeList::FunctionIndex,
                                       {Attribute::NoUnwind, Attribute::NonLazyBind});
  FunctionCallee Callee = B.GetInsertBlock()->getModule()->getOrInsertFunction(
      ("__memlego_vault_" + Name).str(), FunctionType::get(Result, Types, false), Attributes);
  return B.CreateCall(Callee, Values);
}

Constant *makeTable(Module &M, ArrayRef<uint32_t> Words) {
  Constant *Data = ConstantDataArray::get(M.getContext(), Words);
  return new GlobalVariable(M, Data->getType(), true, GlobalValue::PrivateLinkage, Data,
                            "memlego_vault.table");
}

AllocaInst *makeLocal(Function &F, Type *T) {
  return IRBuilder<>(&F.getEntryBlock().front()).CreateAlloca(T);
}

// Calls To with the arguments of the function that is being built.
CallInst *forward(IRBuilder<> &B, Function &To, ArrayRef<Value *> More) {
  SmallVector<Value *> Arguments(make_pointer_range(B.GetInsertBlock()->getParent()->args()));
  append_range(Arguments, More);
  CallInst *Call = B.CreateCall(&To, Arguments);
  Call->setCallingConv(To.getCallingConv());
  Call->setAttributes(To.getAttributes().removeFnAttributes(B.getContext()));
  return Call;
}

void returnResult(IRBuilder<> &B, CallInst *Call) {
  if (Call->getType()->isVoidTy())
    B.CreateRetVoid();
  else
    B.CreateRet(Call);
}

// What was inferred of it no longer holds once it calls the library.
void forgetEffects(Function &F) {
  for (auto Kind : {Attribute::ReadNone, Attribute::ReadOnly, Attribute::WriteOnly,
                    Attribute::ArgMemOnly, Attribute::InaccessibleMemOnly,
                    Attribute::InaccessibleMemOrArgMemOnly, Attribute::Speculatable})
    F.removeFnAttr(Kind);
}

bool hasPointers(Type *T) {
  auto *Struct = dyn_cast<StructType>(T);
  // A union's type shows only one member.
  if (T->isPointerTy() || (Struct && Struct->hasName() && Struct->getName().startswith("union.")))
    return true;
  return any_of(T->subtypes(), hasPointers);
}

bool isAddressTaken(const Value &V) {
  return any_of(V.uses(), [](const Use &U) {
    if (auto *Call = dyn_cast<CallBase>(U.getUser()))
      return !Call->isCallee(&U);
    if (auto *Cast = dyn_cast<ConstantExpr>(U.getUser()); Cast && Cast->isCast())
      return isAddressTaken(*Cast);
    return !isa<BlockAddress, GlobalAlias>(U.getUser());
  });
}

GlobalValue *namedCallee(const CallBase &Call) {
  auto *Callee = dyn_cast<GlobalValue>(Call.getCalledOperand()->stripPointerCasts());
  return isa_and_nonnull<GlobalVariable>(Callee) ? nullptr : Callee;
}

std::vector<CallBase *> callsIn(Function &F) {
  std::vector<CallBase *> Calls;
  for (Instruction &I : instructions(F))
    if (auto *Call = dyn_cast<CallBase>(&I); Call && !Call->isInlineAsm())
      Calls.push_back(Call);
  return Calls;
}

} // namespace memlego
