//! Writes packs as `docs/store.md` specifies them, with small trees that expand to huge ones.

const BLOB: u8 = 1;
const TREE: u8 = 2;

#[derive(Clone, Copy)]
pub struct Object {
    is_tree: bool,
    size: u64,
    hash: blake3::Hash,
}

impl Object {
    pub fn digest(&self) -> String {
        format!("blake3:{}", self.hash)
    }
}

pub struct Pack(Vec<u8>);

impl Default for Pack {
    fn default() -> Self {
        Self(b"hcpack1\n".into())
    }
}

impl Pack {
    pub fn blob(&mut self, bytes: &[u8]) -> Object {
        self.push(BLOB, bytes);
        Object { is_tree: false, size: bytes.len() as u64, hash: blake3::hash(bytes) }
    }

    /// Adds a directory of `count` entries that all point to `object`. Each name has `name_bytes`
    /// bytes.
    pub fn directory(&mut self, object: Object, count: usize, name_bytes: u8) -> Object {
        let (mut node, width) = (vec![1], usize::from(name_bytes));
        for index in 0..count {
            node.push(if object.is_tree { 4 } else { 1 });
            node.extend(object.size.to_le_bytes());
            node.extend(object.hash.as_bytes());
            node.push(name_bytes);
            node.extend(format!("{index:0width$}").as_bytes());
        }
        self.push(TREE, &node);
        let hash = blake3::derive_key("hotcell tree node", &node).into();
        Object { is_tree: true, size: 0, hash }
    }

    pub fn finish(mut self) -> Vec<u8> {
        self.push(0, &[]);
        self.0
    }

    fn push(&mut self, tag: u8, bytes: &[u8]) {
        self.0.push(tag);
        self.0.extend((bytes.len() as u64).to_le_bytes());
        self.0.extend(bytes);
    }
}
