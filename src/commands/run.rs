//! `coli run`: one prompt and its answer.

mod first_word;
mod prompt;

use anyhow::{Result, anyhow};
use coli_engine::generate::{Input, Request};
use coli_engine::scheduler::Finish;
use coli_text::{Message, Role};
use serde_json::json;

use crate::answer::interrupt;
use crate::answer::local::LocalModel;
use crate::answer::printer::Printer;
use crate::answer::settings::Settings;
use crate::image_options::ImageArgs;
use crate::options::EngineArgs;
use crate::output::{self, note};
use first_word::FirstWord;
use prompt::Prompt;

const DEFAULT_NGEN: usize = 1024;

#[derive(clap::Args)]
#[command(override_usage = "coli run [OPTIONS] [MODEL] [PROMPT]... [-- <WORDS>...]")]
pub struct Args {
    /// A folder or a hub id, unless --model names it, and then the prompt. Its words are joined,
    /// and piped input follows them. A last `-` waits for standard input however long it takes
    #[arg(value_name = "MODEL AND PROMPT")]
    words: Vec<String>,
    /// Words of the prompt that are never taken for a model or a flag
    #[arg(last = true, value_name = "WORDS")]
    literal: Vec<String>,
    /// Continue the prompt as it is, without the chat template
    #[arg(long, conflicts_with_all = ["system", "think", "no_think", "effort"])]
    raw: bool,
    /// Go on past the model's stop tokens
    #[arg(long)]
    ignore_eos: bool,
    /// Print one JSON object when the answer is complete
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    images: ImageArgs,
    #[command(flatten)]
    settings: Settings,
    #[command(flatten)]
    engine: EngineArgs,
}

pub fn run(args: Args, has_model_flag: bool) -> Result<()> {
    let Args { mut words, literal, settings, mut engine, .. } = args;
    let may_name_model = !words.is_empty();
    words.extend(literal);
    let model = may_name_model.then(|| take_model(&mut words, has_model_flag)).flatten();
    engine.model.prefer(model.clone());
    let explain = |error: anyhow::Error| match &model {
        Some(model) => error.context(format!(
            "{model:?} is taken for the model (if it begins the prompt, put -- before it)"
        )),
        None => error,
    };
    let images = args.images.read()?;
    engine.must_see = !images.is_empty();
    let prompt = Prompt::read(&words)?;
    if prompt.text.is_empty() {
        let empty = anyhow!("the prompt is empty; give one as an argument or on standard input");
        return Err(explain(empty));
    }
    let folder = engine.folder().map_err(explain)?;

    let trial = (!args.raw).then(|| settings.trial_conversation()).transpose()?;
    let local = LocalModel::open(&engine, &folder, trial, false)?;
    let input = if args.raw && images.is_empty() {
        Input::Texts(vec![prompt.text.clone()])
    } else if args.raw {
        Input::Illustrated(prompt.text.clone(), images)
    } else {
        let mut question = Message::new(Role::User, &*prompt.text);
        question.parts.splice(..0, images.into_iter().map(Into::into));
        Input::Chat(Box::new(settings.conversation(vec![question]).check()?))
    };
    let request =
        Request { ignore_eos: args.ignore_eos, ..local.request(input, &settings, DEFAULT_NGEN) };
    let ngen = request.max_tokens;

    prompt.ensure_complete()?;
    interrupt::install()?;
    let mut printer = Printer::new(!args.json);
    let answer = local.answer(request, &mut printer)?;
    prompt.ensure_complete()?;
    if args.json && answer.finish != Finish::Cancelled {
        output::json(&json!({
            "text": printer.content,
            "reasoning": (!printer.reasoning.is_empty()).then_some(&printer.reasoning),
            "tokens": answer.tokens,
            "finish_reason": answer.finish,
            "stats": answer.report,
        }))?;
    }
    if answer.finish == Finish::Length {
        note(if answer.tokens.len() < ngen {
            "the answer was cut short by the end of the context; raise --ctx".to_owned()
        } else {
            format!("the answer was cut short at token {ngen}; raise --ngen")
        });
    }
    answer.report.show(settings.profile);
    if answer.finish == Finish::Cancelled {
        drop(local);
        interrupt::exit();
    }
    Ok(())
}

/// Removes the first word if it names the model.
fn take_model(words: &mut Vec<String>, has_model_flag: bool) -> Option<String> {
    let (first, rest) = words.split_first()?;
    let rest = rest.strip_suffix(&["-".to_owned()]).unwrap_or(rest);
    match FirstWord::judge(first, rest) {
        FirstWord::Model if !has_model_flag => return Some(words.remove(0)),
        FirstWord::Model => {
            note(format_args!("{first:?} begins the prompt, since --model is given"))
        }
        FirstWord::Doubtful if !has_model_flag => note(format_args!(
            "{first:?} begins the prompt, since it is neither a model's folder nor a known hub id"
        )),
        FirstWord::Doubtful | FirstWord::Prompt => {}
    }
    None
}
