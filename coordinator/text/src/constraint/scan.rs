//! Follows JSON byte by byte, to tell when an array's item or an object's key comes twice.

use std::sync::Arc;

use serde_json::Value;

use crate::schema::{DISTINCT, entries, items};

/// What is nearly enough to tell whether two scans of one reply have the same future.
pub(super) type Summary = (Vec<(usize, Vec<u8>)>, String);

/// The state after some bytes of a value. What precedes its opening bracket is passed over.
#[derive(Clone)]
pub(super) struct Scan {
    /// The simplified schemas that the value may be following.
    roots: Arc<[Arc<Value>]>,
    open: Vec<Container>,
    in_string: bool,
    escaped: bool,
    /// A number is noted when it ends, so that all its spellings become one.
    number: String,
    /// The last byte that was neither in a string nor a space.
    last: u8,
    pub is_over: bool,
}

/// An array, whose members are its items, or an object, whose members are its keys.
#[derive(Clone)]
struct Container {
    is_array: bool,
    index: usize,
    /// The current member so far, without spaces.
    member: Vec<u8>,
    is_noting: bool,
    /// The earlier members, if they must all differ.
    earlier: Option<Arc<Vec<Arc<Member>>>>,
}

struct Member {
    text: Vec<u8>,
    /// Equal values may differ in their escapes and in the order of their keys.
    value: Option<Value>,
}

impl Container {
    fn repeats(&self) -> bool {
        let Some(earlier) = &self.earlier else { return false };
        let value = serde_json::from_slice(&self.member).ok();
        earlier.iter().any(|one| one.text == self.member || (value.is_some() && one.value == value))
    }

    /// The earlier members that the current one may still become.
    fn rivals(&self) -> impl Iterator<Item = &Member> {
        let earlier = self.earlier.iter().flat_map(|all| all.iter()).filter(|_| self.is_noting);
        earlier.map(|one| &**one).filter(|one| one.text.starts_with(&self.member))
    }

    /// Returns whether the member that has ended is new.
    fn end_member(&mut self) -> bool {
        let is_new = !self.repeats();
        if let Some(earlier) = &mut self.earlier {
            let (text, value) = (self.member.clone(), serde_json::from_slice(&self.member).ok());
            Arc::make_mut(earlier).push(Arc::new(Member { text, value }));
        }
        self.is_noting = false;
        is_new
    }
}

impl Scan {
    pub fn new(roots: Arc<[Arc<Value>]>) -> Self {
        let (open, number) = (Vec::new(), String::new());
        Self { roots, open, in_string: false, escaped: false, number, last: 0, is_over: false }
    }

    pub fn has_begun(&self) -> bool {
        !self.open.is_empty()
    }

    pub fn in_string(&self) -> bool {
        self.in_string
    }

    pub fn number_length(&self) -> usize {
        self.number.len()
    }

    /// Whether something is open whose members must differ.
    pub fn is_watching(&self) -> bool {
        self.open.iter().any(|container| container.earlier.is_some())
    }

    /// Whether each open member already differs from all before it, however it goes on.
    pub fn is_safe(&self) -> bool {
        let may_be_whole = !self.in_string && b"\"]}".contains(&self.last);
        self.open.iter().all(|one| {
            one.rivals().next().is_none() && !(may_be_whole && one.is_noting && one.repeats())
        })
    }

    /// The byte with which an earlier member went on from here.
    pub fn familiar_byte(&self) -> Option<u8> {
        self.open.iter().find_map(|one| one.rivals().next()?.text.get(one.member.len()).copied())
    }

    /// The rest of each earlier member that an open one may still become, sorted.
    pub fn sequels(&self) -> Vec<&[u8]> {
        let mut sequels = Vec::new();
        for one in &self.open {
            sequels.extend(one.rivals().map(|rival| &rival.text[one.member.len()..]));
        }
        sequels.sort_unstable();
        sequels
    }

    pub fn summary(&self) -> Summary {
        (self.open.iter().map(|one| (one.index, one.member.clone())).collect(), self.number.clone())
    }

    /// Takes a byte, and returns false if it completes a repetition.
    pub fn push(&mut self, byte: u8) -> bool {
        if self.is_over || (self.open.is_empty() && !b"[{".contains(&byte)) {
            return true;
        } else if self.in_string {
            self.in_string = self.escaped || byte != b'"';
            self.escaped = !self.escaped && byte == b'\\';
            self.note(&[byte]);
            return true;
        }
        let in_key = self.open.last().is_some_and(|one| !one.is_array && one.is_noting);
        let signs: &[u8] = if self.number.is_empty() { b"-" } else { b"+-.eE" };
        if !in_key && (byte.is_ascii_digit() || signs.contains(&byte)) {
            self.number.push(byte.into());
            return true;
        } else if let Ok(number) = std::mem::take(&mut self.number).parse::<f64>() {
            // Adding zero takes the sign off a negative zero.
            self.note(format!("{:?}", number + 0.0).as_bytes());
        }
        if byte.is_ascii_whitespace() {
            return true;
        }
        self.last = byte;
        self.punctuate(byte, in_key)
    }

    fn punctuate(&mut self, byte: u8, in_key: bool) -> bool {
        let mut is_new = true;
        if let Some(inner) = self.open.last_mut()
            && (if inner.is_array { b",]".contains(&byte) } else { in_key && byte == b':' })
        {
            is_new = inner.end_member();
        }
        if b"]}".contains(&byte) {
            self.open.pop();
            self.is_over = self.open.is_empty();
        }
        self.note(&[byte]);
        match (byte, self.open.last_mut()) {
            (b'"', _) => self.in_string = true,
            (b',', Some(inner)) => {
                inner.member.clear();
                inner.index += 1;
                inner.is_noting = !inner.is_array || inner.earlier.is_some();
            }
            (b'[' | b'{', _) => {
                let is_array = byte == b'[';
                let earlier =
                    self.must_differ(if is_array { "array" } else { "object" }).then(Arc::default);
                let is_noting = !is_array || earlier.is_some();
                self.open.push(Container {
                    is_array,
                    index: 0,
                    member: Vec::new(),
                    is_noting,
                    earlier,
                });
            }
            _ => {}
        }
        is_new
    }

    fn note(&mut self, bytes: &[u8]) {
        for container in self.open.iter_mut().filter(|one| one.is_noting) {
            container.member.extend(bytes);
        }
    }

    /// Whether the members of a container of `kind` that opens here must differ. Where the value
    /// may be following several choices of a union, one that says so is enough.
    fn must_differ(&self, kind: &str) -> bool {
        self.roots.iter().any(|root| {
            let mut here = choices(root, vec![root]);
            for container in &self.open {
                let key = serde_json::from_slice(&container.member)
                    .unwrap_or_else(|_| String::from_utf8_lossy(&container.member).into_owned());
                let mut inner = Vec::new();
                for schema in here {
                    if container.is_array {
                        inner.push(
                            schema["prefixItems"].get(container.index).unwrap_or(&schema["items"]),
                        );
                    } else if let Some(named) = schema["properties"].get(&key) {
                        inner.push(named);
                    } else {
                        inner.extend(entries(&schema["patternProperties"]).map(|(_, one)| one));
                        inner.push(&schema["additionalProperties"]);
                    }
                }
                here = choices(root, inner);
            }
            here.iter().any(|schema| schema["type"] == kind && schema[DISTINCT] == true)
        })
    }
}

/// `schemas` with their references and unions followed, once each.
fn choices<'a>(root: &'a Value, mut schemas: Vec<&'a Value>) -> Vec<&'a Value> {
    let mut found = Vec::<&Value>::new();
    while let Some(schema) = schemas.pop() {
        if schema.is_object() && !found.iter().any(|&other| std::ptr::eq(other, schema)) {
            schemas.extend(schema["$ref"].as_str().and_then(|name| root.pointer(&name[1..])));
            schemas.extend(items(&schema["anyOf"]));
            found.push(schema);
        }
    }
    found
}
