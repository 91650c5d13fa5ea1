//! Flags and variables that people bring from colibri, rewritten into ours before parsing.

mod table;

use std::ffi::{OsStr, OsString};

use clap::{Arg, Command};

use table::{Meaning, lookup, truth};

/// The command line as clap should see it, and notes to log.
pub fn adapt(arguments: Vec<OsString>, cli: &Command) -> (Vec<OsString>, Vec<String>) {
    let text =
        |(name, value): (OsString, OsString)| name.into_string().ok().zip(value.into_string().ok());
    let mut variables: Vec<_> = std::env::vars_os().filter_map(text).collect();
    // The first to set a flag wins, and `MTP=0` outranks any `DRAFT`.
    variables.sort_by_key(|(name, value)| (truth(value) != Some(false), name.clone()));
    rewrite(arguments, &variables, cli)
}

fn rewrite(
    arguments: Vec<OsString>,
    variables: &[(String, String)],
    cli: &Command,
) -> (Vec<OsString>, Vec<String>) {
    let Some(Invocation { command, path, rest }) = split_command(&arguments, cli) else {
        return (arguments, Vec::new());
    };
    let mut line = Line { cli, command, kept: Vec::new(), added: Vec::new(), notes: Vec::new() };
    let foreign = line.take_foreign_flags(rest);
    for (name, value) in &foreign {
        line.apply(name, value);
    }
    // Variables were exported for running models, and would be noise beside anything else.
    if line.flag("ram").is_some() {
        let ours =
            |name: &str| command.get_arguments().any(|flag| flag.get_env() == Some(name.as_ref()));
        for (name, value) in
            variables.iter().filter(|(name, value)| !value.is_empty() && !ours(name))
        {
            line.apply(name, value.trim());
        }
    }
    ([path, line.added, line.kept].concat(), line.notes)
}

/// A command line, split around the command that it runs.
struct Invocation<'a> {
    command: &'a Command,
    /// The words that name the command, from the program's own name on.
    path: Vec<OsString>,
    rest: Vec<OsString>,
}

/// Finds the command. Unlike clap, colibri also takes flags before it.
fn split_command<'a>(arguments: &[OsString], cli: &'a Command) -> Option<Invocation<'a>> {
    let mut words = arguments.iter().cloned();
    let (mut command, mut path, mut rest) = (cli, vec![words.next()?], Vec::new());
    while command.has_subcommands() {
        let word = words.next()?;
        if let Some(inner) = command.find_subcommand(&word) {
            command = inner;
            path.push(word);
            continue;
        }
        let (name, inline) = long_flag(&word)?;
        let takes_value = match find_anywhere(cli, name) {
            Some(flag) => flag.get_action().takes_values(),
            None => lookup(&format!("--{name}"))?.takes_value,
        };
        let value = if takes_value && inline.is_none() { Some(words.next()?) } else { None };
        rest.extend([word].into_iter().chain(value));
    }
    rest.extend(words);
    Some(Invocation { command, path, rest })
}

/// The name in `--name` or `--name=value`, and the value.
fn long_flag(word: &OsStr) -> Option<(&str, Option<&str>)> {
    let flag = word.to_str()?.strip_prefix("--")?;
    Some(flag.split_once('=').map_or((flag, None), |(name, value)| (name, Some(value))))
}

fn find<'a>(command: &'a Command, name: &str) -> Option<&'a Arg> {
    command.get_arguments().find(|flag| {
        flag.get_long() == Some(name)
            || flag.get_all_aliases().is_some_and(|all| all.contains(&name))
    })
}

fn find_anywhere<'a>(command: &'a Command, name: &str) -> Option<&'a Arg> {
    find(command, name)
        .or_else(|| command.get_subcommands().find_map(|inner| find_anywhere(inner, name)))
}

/// A command line that is being rewritten.
struct Line<'a> {
    cli: &'a Command,
    command: &'a Command,
    /// The user's words that clap knows.
    kept: Vec<OsString>,
    /// Our flags that stand for colibri's flags and variables.
    added: Vec<OsString>,
    notes: Vec<String>,
}

impl<'a> Line<'a> {
    fn flag(&self, name: &str) -> Option<&'a Arg> {
        find(self.command, name).or_else(|| find(self.cli, name))
    }

    /// Keeps every word but the flags that only the table knows, which it returns with their values.
    fn take_foreign_flags(&mut self, words: Vec<OsString>) -> Vec<(String, String)> {
        let (mut words, mut foreign) = (words.into_iter().peekable(), Vec::new());
        while let Some(word) = words.next_if(|word| word != "--") {
            let unknown = long_flag(&word).filter(|(name, _)| self.flag(name).is_none());
            let entry = unknown.and_then(|(name, _)| lookup(&format!("--{name}")));
            let Some(((name, inline), entry)) = unknown.zip(entry) else {
                self.kept.push(word);
                continue;
            };
            let (name, follows) = (format!("--{name}"), entry.takes_value && inline.is_none());
            let next = words.next_if(|word| follows && long_flag(word).is_none());
            let value = next.as_deref().map(OsStr::to_string_lossy);
            foreign.push((name, inline.or(value.as_deref()).unwrap_or_default().to_owned()));
        }
        self.kept.extend(words);
        foreign
    }

    fn apply(&mut self, name: &str, value: &str) {
        let Some(entry) = lookup(name) else { return };
        let is_flag = name.starts_with("--");
        let given = format!("{name}{}{value}", if is_flag { " " } else { "=" });
        let given = given.trim_end();
        let note = match entry.meaning {
            Meaning::Sets(flag, _) if self.flag(flag).is_none() => {
                format!("{given} has no effect on this command")
            }
            Meaning::Sets(flag, _) if self.is_given(flag) => return,
            Meaning::Sets(flag, translate) => match translate(value) {
                Some(value) => {
                    self.added.push(format!("--{flag}={value}").into());
                    format!("{given} is taken as --{flag} {value}")
                }
                None => format!("{given} is not supported: it is no value for --{flag}"),
            },
            Meaning::Switches { on, off } => {
                let switch = truth(value).and_then(|value| if value { on } else { off });
                match switch.filter(|switch| self.flag(switch).is_some()) {
                    _ if [on, off].into_iter().flatten().any(|switch| self.is_given(switch)) => {
                        return;
                    }
                    Some(switch) => {
                        self.added.push(format!("--{switch}").into());
                        format!("{given} is taken as --{switch}")
                    }
                    None => format!("{given} is not needed"),
                }
            }
            Meaning::Lossy(flag) if self.flag(flag).is_none() || self.is_given(flag) => return,
            Meaning::Lossy(flag) => {
                format!("{given} is ignored: it lowers quality, so it takes the flag --{flag}")
            }
            Meaning::NotNeeded(reason) => format!("{given} is not needed: {reason}"),
            Meaning::NotSupported(reason) => format!("{given} is not supported: {reason}"),
        };
        self.notes.push(note);
    }

    fn is_given(&self, flag: &str) -> bool {
        let words = self.added.iter().chain(&self.kept).take_while(|word| *word != "--");
        words.filter_map(|word| long_flag(word)).any(|(name, _)| name == flag)
    }
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    use super::*;

    /// The rewritten line, which must parse, and the notes.
    fn adapted(variables: &str, line: &str) -> (String, Vec<String>) {
        let pairs = variables.split_whitespace().filter_map(|pair| pair.split_once('='));
        let variables: Vec<_> = pairs.map(|(name, value)| (name.into(), value.into())).collect();
        let cli = crate::Cli::command();
        let (words, notes) = rewrite(line.split(' ').map(Into::into).collect(), &variables, &cli);
        cli.try_get_matches_from(&words).unwrap();
        (words.join(" ".as_ref()).into_string().unwrap(), notes)
    }

    #[test]
    fn variables_become_flags_unless_the_flag_is_given() {
        let variables = "CAP=9 DIRECT=1 HOME=/ OMP_NUM_THREADS=6,2 PILOT=0 PREFETCH=0 RAM_GB=24";
        let (line, notes) = adapted(variables, "coli bench speed --cap=3");
        assert_eq!(
            line,
            "coli bench speed --direct=on --threads=6 --no-lookahead --ram=24 --cap=3"
        );
        assert_eq!(notes[3], "RAM_GB=24 is taken as --ram 24");
    }

    #[test]
    fn no_variable_turns_on_a_lossy_mode() {
        let variables =
            "CACHE_ROUTE=1 EXPERT_BUDGET=2 K3_BITS=4 ROUTE_J=1 ROUTE_M=9 TOPK=1 TOPP=0.5";
        for command in ["coli run", "coli chat", "coli serve", "coli bench speed"] {
            let (line, notes) = adapted(variables, command);
            assert_eq!((line.as_str(), notes.len()), (command, 7));
            assert!(notes[5].starts_with("TOPK=1 is ignored") && notes[5].ends_with("top-k"));
        }
    }

    #[test]
    fn flags_may_come_before_the_command() {
        let (line, notes) =
            adapted("", "coli --model bench --gpu none --auto-tier --exact bench speed --vram=0");
        assert_eq!(
            (line.as_str(), notes.len()),
            ("coli bench speed --model bench --gpu none --exact --vram=0", 1)
        );
    }

    #[test]
    fn every_habit_gets_one_line() {
        let variables =
            "COLI_CUDA=0 COLI_CUDA_PIPE=2 CTX=lots K3_EXPERT_GB=8 NUCLEUS=0.9 PIN_GB= PROF=0";
        let (line, notes) = adapted(variables, "coli bench speed --topk 4 --json");
        assert_eq!(line, "coli bench speed --expert-top-k=4 --gpu=off --json");
        let verdicts: Vec<_> = notes.iter().filter_map(|note| note.split(':').next()).collect();
        let expected = [
            "--topk 4 is taken as --expert-top-k 4",
            "COLI_CUDA=0 is taken as --gpu off",
            "COLI_CUDA_PIPE=2 is not needed",
            "CTX=lots is not supported",
            "K3_EXPERT_GB=8 is not needed",
            "NUCLEUS=0.9 has no effect on this command",
            "PROF=0 is not needed",
        ];
        assert_eq!(verdicts, expected);
    }

    #[test]
    fn lines_that_are_not_colibris_are_left_to_clap() {
        let cli = crate::Cli::command();
        for line in [
            "coli",
            "coli --version",
            "coli help score",
            "coli --nonsense score",
            "coli score -- --gpu 1",
        ] {
            let words: Vec<OsString> = line.split(' ').map(Into::into).collect();
            assert_eq!(rewrite(words.clone(), &[], &cli), (words, Vec::new()));
        }
    }
}
