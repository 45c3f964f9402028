// SPDX-License-Identifier: Apache-2.0

#include <fnmatch.h>
#include <llvm/ADT/StringExtras.h>
#include <llvm/ADT/StringSwitch.h>
#include <llvm/Support/ConvertUTF.h>
#include <llvm/Support/FileSystem.h>
#include <llvm/Support/MemoryBuffer.h>

#include "vault.h"

using namespace llvm;

namespace memlego {

constexpr uint64_t MostBytes = 1 << 20;

static Error failure(const Twine &Message) {
  return createStringError(inconvertibleErrorCode(), Message);
}

static std::string quoted(StringRef Text) {
  std::string Quoted = "'";
  raw_string_ostream Stream(Quoted);
  printEscapedString(Text.take_front(200), Stream);
  return Stream.str() + "'";
}

static Expected<std::string> readText(StringRef Path) {
  sys::fs::file_status Status;
  if (!sys::fs::status(Path, Status) && (!is_regular_file(Status) || Status.getSize() > MostBytes))
    return failure(quoted(Path) + " is not a list of functions: give a text file of up to 1 MiB");
  auto File = MemoryBuffer::getFile(Path);
  if (!File)
    return failure("cannot read " + quoted(Path) + " (" + File.getError().message() +
                   "): set MEMLEGO_VAULT to the list's full path");
  StringRef Text = (*File)->getBuffer();
  if (hasUTF16ByteOrderMark({Text.data(), Text.size()}))
    return failure(quoted(Path) + " is in UTF-16: save it as UTF-8");
  Text.consume_front("\xEF\xBB\xBF");
  return Text.str();
}

Expected<List> List::read() {
  const char *Setting = getenv("MEMLEGO_VAULT");
  StringRef Path = StringRef(Setting ? Setting : "").trim();
  if (Path.empty())
    return failure("there is no list of functions: set MEMLEGO_VAULT to its path");
  Expected<std::string> Text = readText(Path);
  if (!Text)
    return Text.takeError();

  List L;
  StringRef Rest = *Text;
  for (unsigned Number = 1; !Rest.empty(); Number++) {
    StringRef Line = Rest.take_front(Rest.find_first_of("\r\n"));
    Rest = Rest.drop_front(Line.size());
    if (!Rest.consume_front("\r\n"))
      Rest = Rest.substr(1);
    if (Error E = L.parseLine(Line.split('#').first))
      return failure(quoted(Path) + ", line " + Twine(Number) + ": " + toString(std::move(E)));
  }
  if (L.Names.empty() && L.Patterns.empty())
    return failure(quoted(Path) + " lists no function: write 'sensitive NAME' or 'untrusted NAME'");
  return L;
}

Error List::parseLine(StringRef Line) {
  SmallVector<StringRef> Words;
  SplitString(Line, Words, " \t,:");
  if (Words.empty())
    return Error::success();
  if (Words[0].equals_insensitive("version"))
    return Words.size() == 2 && Words[1] == "1"
               ? Error::success()
               : failure(quoted(Line.trim()) +
                         " is not known to this plugin, which reads version 1");

  Role R = StringSwitch<Role>(Words[0])
               .CaseLower("sensitive", Role::Sensitive)
               .CaseLower("untrusted", Role::Untrusted)
               .CaseLower("keeps", Role::Keeps)
               .Default(Role::Trusted);
  if (R == Role::Trusted)
    return failure(quoted(Words[0]) + " is unknown: begin with sensitive, untrusted or keeps");
  if (Words.size() == 1)
    return failure(quoted(Words[0]) + " names no function: put them on the same line");

  for (StringRef Word : drop_begin(Words)) {
    Word.consume_back("()");
    if (Word.empty() ||
        !all_of(Word, [](char C) { return isAlnum(C) || StringRef("_$*?").contains(C); }))
      return failure(quoted(Word) + " is no function's name: use letters, digits, _, * and ?");
    if (Word.find_first_of("*?") != StringRef::npos) {
      Patterns.emplace_back(Word, R);
      continue;
    }
    Role &Known = Names.emplace(Word, R).first->second;
    if ((Known == Role::Sensitive) != (R == Role::Sensitive))
      return failure(quoted(Word) + " is both sensitive and untrusted: list it once");
    Known = std::max(Known, R);
  }
  return Error::success();
}

Role List::roleOf(StringRef Name) const {
  // That marks a name given with asm().
  Name.consume_front("\01");
  if (Name.startswith("llvm.") || Name.ltrim('_').startswith("memlego_vault"))
    return Role::Trusted;
  std::string Text = Name.str();
  if (auto Found = Names.find(Text); Found != Names.end())
    return Found->second;
  for (auto &[Pattern, R] : reverse(Patterns))
    if (!fnmatch(Pattern.c_str(), Text.c_str(), 0))
      return R;
  return Role::Trusted;
}

} // namespace memlego
