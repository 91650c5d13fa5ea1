//! Lists and dicts that a template can change, as Python's can and minijinja's cannot.

use std::collections::BTreeMap;
use std::sync::Arc;

use minijinja::value::{Enumerator, Object, ObjectRepr, ValueKind, ValueOrKwargs, from_args};
use minijinja::{Environment, Error, ErrorKind, State, Value, functions};
use parking_lot::Mutex;

const METHODS: [&str; 10] = [
    "append",
    "clear",
    "extend",
    "insert",
    "pop",
    "remove",
    "reverse",
    "setdefault",
    "sort",
    "update",
];

/// Whether a template calls a method that changes a list or a dict.
pub(super) fn is_needed(source: &str) -> bool {
    METHODS.iter().any(|method| source.contains(&format!(".{method}(")))
}

/// Makes changeable whatever `source` assigns, as `environment` will run it.
pub(super) fn prepare(source: &str, environment: &mut Environment) -> String {
    environment.add_filter("mutable", |value: Value| copy(&value));
    environment.add_function("namespace", |fields: Option<ValueOrKwargs>| {
        functions::namespace(fields.map(|fields| copy(&fields).into()))
    });
    let tags = source.split("{%").map(|tag| assign_a_copy(tag).unwrap_or_else(|| tag.to_owned()));
    tags.collect::<Vec<_>>().join("{%")
}

/// `None` unless the text after a `{%` assigns something other than a namespace.
fn assign_a_copy(tag: &str) -> Option<String> {
    let statement = tag.split_once("%}")?.0.trim_end_matches(['-', '+']);
    let (target, value) = statement.split_once('=')?;
    let is_set = target.trim_start_matches(['-', '+']).split_whitespace().next() == Some("set");
    (is_set && !target.contains('|') && !value.contains("namespace("))
        .then(|| format!("{target}= ({value}) | mutable {}", &tag[statement.len()..]))
}

/// `value` with all its lists and dicts changeable. Those that already are stay shared.
pub(super) fn copy(value: &Value) -> Value {
    let items = || value.try_iter().into_iter().flatten();
    match value.kind() {
        _ if identity(value).is_some() => value.clone(),
        ValueKind::Seq | ValueKind::Iterable => {
            Value::from_object(List(Mutex::new(items().map(|item| copy(&item)).collect())))
        }
        ValueKind::Map => {
            let dict = Dict::default();
            items().for_each(|key| dict.set(copy(&value.get_item(&key).unwrap_or_default()), key));
            Value::from_object(dict)
        }
        _ => value.clone(),
    }
}

fn identity(value: &Value) -> Option<*const ()> {
    let list = value.downcast_object_ref::<List>().map(|list| std::ptr::from_ref(list).cast());
    list.or(value.downcast_object_ref::<Dict>().map(|dict| std::ptr::from_ref(dict).cast()))
}

/// A copy of `value` to put into `holder`, which must not come to hold itself.
fn item_for<T>(holder: &Arc<T>, value: &Value) -> Result<Value, Error> {
    let item = copy(value);
    let mut pending = vec![item.clone()];
    while let Some(inner) = pending.pop() {
        if identity(&inner) == Some(Arc::as_ptr(holder).cast()) {
            return Err(invalid("a list or dict cannot hold itself"));
        } else if let Some(list) = inner.downcast_object_ref::<List>() {
            pending.extend(list.0.lock().iter().cloned());
        } else if let Some(dict) = inner.downcast_object_ref::<Dict>() {
            pending.extend(dict.0.lock().entries.values().map(|(_, value)| value.clone()));
        }
    }
    Ok(item)
}

fn invalid(message: &'static str) -> Error {
    Error::new(ErrorKind::InvalidOperation, message)
}

#[derive(Debug)]
struct List(Mutex<Vec<Value>>);

impl Object for List {
    fn repr(self: &Arc<Self>) -> ObjectRepr {
        ObjectRepr::Seq
    }

    fn get_value(self: &Arc<Self>, key: &Value) -> Option<Value> {
        self.0.lock().get(key.as_usize()?).cloned()
    }

    fn enumerate(self: &Arc<Self>) -> Enumerator {
        Enumerator::Seq(self.0.lock().len())
    }

    fn call_method(
        self: &Arc<Self>,
        state: &mut State,
        method: &str,
        args: &[Value],
    ) -> Result<Value, Error> {
        let length = self.0.lock().len() as i64;
        let place = |index: i64| if index < 0 { index + length } else { index };
        match method {
            "append" => {
                let item = item_for(self, from_args::<(&Value,)>(args)?.0)?;
                self.0.lock().push(item);
            }
            "extend" => {
                let items = from_args::<(&Value,)>(args)?.0.try_iter()?;
                let items: Result<Vec<_>, _> = items.map(|item| item_for(self, &item)).collect();
                self.0.lock().extend(items?);
            }
            "insert" => {
                let (index, item): (i64, &Value) = from_args(args)?;
                let item = item_for(self, item)?;
                self.0.lock().insert(place(index).clamp(0, length) as usize, item);
            }
            "pop" => {
                let index = place(from_args::<(Option<i64>,)>(args)?.0.unwrap_or(-1));
                let item =
                    (0..length).contains(&index).then(|| self.0.lock().remove(index as usize));
                return item.ok_or_else(|| invalid("pop index out of range"));
            }
            "remove" => {
                let (unwanted, items) = (from_args::<(&Value,)>(args)?.0, self.0.lock().clone());
                let index = items.iter().position(|item| item == unwanted);
                self.0.lock().remove(index.ok_or_else(|| invalid("the item is not in the list"))?);
            }
            "sort" => {
                let args = [&[Value::from_dyn_object(self.clone())], args].concat();
                let sorted = state.apply_filter("sort", &args)?.try_iter()?.collect();
                *self.0.lock() = sorted;
            }
            "reverse" => self.0.lock().reverse(),
            "clear" => self.0.lock().clear(),
            _ => return Err(ErrorKind::UnknownMethod.into()),
        }
        Ok(().into())
    }
}

#[derive(Debug, Default)]
struct Dict(Mutex<Entries>);

#[derive(Debug, Default)]
struct Entries {
    /// Each value has the number of its insertion, which gives the keys their order.
    entries: BTreeMap<Value, (usize, Value)>,
    insertions: usize,
}

impl Dict {
    fn set(&self, value: Value, key: Value) {
        let Entries { entries, insertions } = &mut *self.0.lock();
        *insertions += 1;
        entries.entry(key).or_insert((*insertions, Value::UNDEFINED)).1 = value;
    }
}

impl Object for Dict {
    fn get_value(self: &Arc<Self>, key: &Value) -> Option<Value> {
        // Comparing such a key could need this very dict, which is locked.
        identity(key).is_none().then(|| Some(self.0.lock().entries.get(key)?.1.clone()))?
    }

    fn enumerate(self: &Arc<Self>) -> Enumerator {
        let dict = self.0.lock();
        let keys = dict.entries.iter().map(|(key, (number, _))| (number, key.clone()));
        Enumerator::Values(keys.collect::<BTreeMap<_, _>>().into_values().collect())
    }

    fn call_method(
        self: &Arc<Self>,
        _: &mut State,
        method: &str,
        args: &[Value],
    ) -> Result<Value, Error> {
        match method {
            "update" => {
                for other in args {
                    for key in other.try_iter()? {
                        self.set(item_for(self, &other.get_item(&key)?)?, key);
                    }
                }
            }
            "setdefault" | "pop" => {
                let (key, default) = match args {
                    [key] if key.as_object().is_none() => (key, None),
                    [key, default] if key.as_object().is_none() => (key, Some(default)),
                    _ => return Err(invalid("give a key, and at most a default")),
                };
                if method == "pop" {
                    let value = self.0.lock().entries.remove(key).map(|(_, value)| value);
                    return value.or(default.cloned()).ok_or_else(|| invalid("the key is missing"));
                } else if self.get_value(key).is_none() {
                    self.set(item_for(self, default.unwrap_or(&().into()))?, key.clone());
                }
                return Ok(self.get_value(key).unwrap_or_default());
            }
            "clear" => self.0.lock().entries.clear(),
            _ => return Err(ErrorKind::UnknownMethod.into()),
        }
        Ok(().into())
    }
}
