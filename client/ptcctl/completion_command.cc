#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "client/ptcctl/commands.h"

namespace ptc::ctl {
namespace {

// It follows the words typed so far down the tree of commands, and falls back to file names.
constexpr char kFunction[] = R"sh(_ptcctl() {
  local command= word
  for word in "${COMP_WORDS[@]:1:COMP_CWORD-1}"; do
    [[ $word == -- ]] && return
    [[ -n $(_ptcctl_words "${command:+$command }$word") ]] && command=${command:+$command }$word
  done
  COMPREPLY=($(compgen -W "$(_ptcctl_words "$command")" -- "${COMP_WORDS[COMP_CWORD]}"))
}
complete -o default -F _ptcctl ptcctl
)sh";

class Completion final : public Command {
 public:
  explicit Completion(const CommandLine& line) : line_(line) {}

  void Declare(Flags& flags) override {
    flags.Add("SHELL", shell_, "bash or zsh").OneOf({"bash", "zsh"});
  }

  absl::StatusOr<Output> Run(const DaemonAddress& /*daemon*/) override {
    std::string script = shell_ == "zsh" ? "autoload -U +X bashcompinit && bashcompinit\n" : "";
    script += "_ptcctl_words() {\n  case \"$1\" in\n";
    for (const auto& [command, words] : line_.Vocabulary()) {
      absl::StrAppendFormat(&script, "    '%s') echo '%s' ;;\n", command,
                            absl::StrJoin(words, " "));
    }
    absl::StrAppend(&script, "  esac\n}\n", kFunction);
    return Output{{{"script", script}}, script};
  }

 private:
  const CommandLine& line_;
  std::string shell_;
};

}  // namespace

void AddCompletionCommand(CommandLine& line) {
  line.Add("completion", "Print a script that lets a shell complete commands and flags",
           "completion bash >> ~/.bashrc", std::make_unique<Completion>(line));
}

}  // namespace ptc::ctl
