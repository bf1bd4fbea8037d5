use std::collections::BTreeMap;

fn main() {
    let mut index: BTreeMap<String, Vec<String>> = BTreeMap::new();
    for i in 0..1_000_000u64 {
        let key = format!("word-{}", i * 7919 % 50_021);
        let list = index.entry(key).or_default();
        list.push(i.to_string());
        if list.len() > 8 {
            list.clear();
        }
    }
    println!("{}", index.len());
}
