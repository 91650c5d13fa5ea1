//! The value of a key, which stays in the header's bytes until it is asked for.

use serde_json::Value as Json;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    Unsigned { bytes: usize },
    Signed { bytes: usize },
    F32,
    F64,
    Bool,
    Text,
}

impl Kind {
    /// The id of an array, which is followed by the kind of its items.
    pub const ARRAY_ID: u32 = 9;

    pub fn from_id(id: u32) -> Option<Self> {
        Some(match id {
            0 | 2 | 4 => Self::Unsigned { bytes: 1 << (id / 2) },
            1 | 3 | 5 => Self::Signed { bytes: 1 << (id / 2) },
            6 => Self::F32,
            7 => Self::Bool,
            8 => Self::Text,
            10 => Self::Unsigned { bytes: 8 },
            11 => Self::Signed { bytes: 8 },
            12 => Self::F64,
            _ => return None,
        })
    }

    /// The bytes of an item. Of a string, they are those of its length.
    pub fn bytes(self) -> usize {
        match self {
            Self::Unsigned { bytes } | Self::Signed { bytes } => bytes,
            Self::Bool => 1,
            Self::F32 => 4,
            Self::F64 | Self::Text => 8,
        }
    }
}

/// One item or an array of them. The parser has checked that `bytes` holds whole items.
#[derive(Clone, Copy, Debug)]
pub struct Value<'a> {
    pub(crate) kind: Kind,
    pub(crate) is_array: bool,
    pub(crate) bytes: &'a [u8],
}

impl<'a> Value<'a> {
    /// The items of an array. Any other value is its own single item.
    pub fn items(self) -> impl Iterator<Item = Self> {
        let mut rest = self.bytes;
        std::iter::from_fn(move || {
            let text = match self.kind {
                Kind::Text => u64::from_le_bytes(*rest.first_chunk()?) as usize,
                _ => 0,
            };
            let bytes = rest.split_off(..self.kind.bytes() + text)?;
            Some(Self { kind: self.kind, is_array: false, bytes })
        })
    }

    /// An integer of any width, or a boolean as 0 or 1.
    pub fn integer(self) -> Option<i128> {
        let is_negative = match self.kind {
            _ if self.is_array => return None,
            Kind::Unsigned { .. } | Kind::Bool => false,
            Kind::Signed { .. } => *self.bytes.last()? >= 0x80,
            _ => return None,
        };
        let mut wide = [if is_negative { 0xff } else { 0 }; 16];
        wide[..self.bytes.len()].copy_from_slice(self.bytes);
        Some(i128::from_le_bytes(wide))
    }

    pub fn number(self) -> Option<f64> {
        match self.kind {
            _ if self.is_array => None,
            Kind::F32 => Some(f32::from_le_bytes(*self.bytes.first_chunk()?).into()),
            Kind::F64 => Some(f64::from_le_bytes(*self.bytes.first_chunk()?)),
            _ => self.integer().map(|integer| integer as f64),
        }
    }

    /// A string that is valid UTF-8.
    pub fn text(self) -> Option<&'a str> {
        let is_text = self.kind == Kind::Text && !self.is_array;
        is_text.then(|| str::from_utf8(&self.bytes[8..]).ok())?
    }

    /// What JSON cannot hold, such as NaN, becomes null.
    pub fn to_json(self) -> Json {
        let json = match self.kind {
            _ if self.is_array => Some(self.items().map(Self::to_json).collect()),
            Kind::Unsigned { .. } => self.integer().map(|integer| (integer as u64).into()),
            Kind::Signed { .. } => self.integer().map(|integer| (integer as i64).into()),
            Kind::Bool => self.integer().map(|integer| (integer != 0).into()),
            Kind::Text => self.text().map(Json::from),
            Kind::F64 => self.number().map(Json::from),
            // The shortest decimal of an f32 is what its writer meant, and survives a JSON file.
            Kind::F32 => self
                .number()
                .and_then(|wide| (wide as f32).to_string().parse::<f64>().ok())
                .map(Json::from),
        };
        json.unwrap_or_default()
    }
}
