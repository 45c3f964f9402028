// SPDX-License-Identifier: Apache-2.0
// What is settled for a whole program, as it is linked and as it starts.

#include <llvm/Transforms/Utils/ModuleUtils.h>

#include "vault.h"

using namespace llvm;

namespace memlego {

constexpr uint32_t AbiVersion = 1;
// Before the program's own constructors, and after its destructors.
constexpr int Priority = 101;
constexpr StringLiteral Section = "memlego_trusted";

static GlobalVariable *makeArray(Module &M, ArrayRef<Constant *> Addresses) {
  Type *Pointer = Type::getInt8PtrTy(M.getContext());
  SmallVector<Constant *> Items;
  for (Constant *Address : Addresses)
    Items.push_back(ConstantExpr::getPointerCast(Address, Pointer));
  auto *T = ArrayType::get(Pointer, Items.size());
  auto *Array = new GlobalVariable(M, T, true, GlobalValue::PrivateLinkage,
                                   ConstantArray::get(T, Items), "memlego_vault.addresses");
  Array->setAlignment(Align(8));
  appendToUsed(M, Array);
  return Array;
}

static GlobalVariable *hiddenSymbol(Module &M, const Twine &Name) {
  auto *Symbol = new GlobalVariable(M, Type::getInt8Ty(M.getContext()), true,
                                    GlobalValue::ExternalLinkage, nullptr, Name);
  Symbol->setVisibility(GlobalValue::HiddenVisibility);
  return Symbol;
}

// A misspelt name would protect nothing, and only the linker sees every file. So each name is a
// symbol, which the files that have that function define.
void requireListedNames(Module &M, const List &L) {
  // Not in a file that has none of them, such as the trials of a configure script.
  if (none_of(M, [&](const Function &F) { return L.roleOf(F.getName()) != Role::Trusted; }))
    return;
  SmallVector<Constant *> Symbols;
  for (auto &[Name, R] : L.Names) {
    bool IsSensitive = R == Role::Sensitive;
    GlobalVariable *Symbol = hiddenSymbol(
        M, "MEMLEGO_VAULT lists " + Name + " but no file built with the plugin " +
               (IsSensitive ? "defines it" : "uses it"));
    const GlobalValue *Found = M.getNamedValue(Name);
    Found = Found ? Found : M.getNamedValue("\01" + Name);
    if (Found && !(IsSensitive && Found->isDeclaration())) {
      Symbol->setInitializer(Constant::getNullValue(Symbol->getValueType()));
      Symbol->setLinkage(GlobalValue::WeakAnyLinkage);
    }
    Symbols.push_back(Symbol);
  }
  makeArray(M, Symbols);
}

// One copy is left after linking.
static Function *makeHook(Module &M, StringRef Name, ArrayRef<Value *> Arguments) {
  auto *T = FunctionType::get(Type::getVoidTy(M.getContext()), false);
  Function *Hook = Function::Create(T, GlobalValue::LinkOnceODRLinkage, "memlego_vault." + Name, M);
  Hook->setVisibility(GlobalValue::HiddenVisibility);
  Hook->setComdat(M.getOrInsertComdat(Hook->getName()));
  IRBuilder<> B(BasicBlock::Create(M.getContext(), "", Hook));
  returnResult(B, callRuntime(B, Name, B.getVoidTy(), Arguments));
  return Hook;
}

void addStartup(Module &M, ArrayRef<GlobalValue *> Trusted) {
  SmallVector<Constant *> Addresses(Trusted.begin(), Trusted.end());
  // So that the section exists.
  Addresses.push_back(Constant::getNullValue(Type::getInt8PtrTy(M.getContext())));
  GlobalVariable *Table = makeArray(M, Addresses);
  Table->setConstant(false);
  Table->setSection(Section);

  Value *First = hiddenSymbol(M, "__start_" + Section), *End = hiddenSymbol(M, "__stop_" + Section);
  Value *Version = ConstantInt::get(Type::getInt32Ty(M.getContext()), AbiVersion);
  Function *Start = makeHook(M, "start", {Version, First, End});
  Function *Finish = makeHook(M, "finish", First);
  appendToGlobalCtors(M, Start, Priority, Start);
  appendToGlobalDtors(M, Finish, Priority, Finish);
}

} // namespace memlego
