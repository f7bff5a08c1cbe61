//! Finds users in the image's own files: a static binary cannot use the C library's lookup.

use std::fs;

use hotcell_protocol::limits::MAX_NAME_BYTES;
use hotcell_protocol::{DEFAULT_UID, escape};

#[derive(Debug, PartialEq, Eq)]
pub struct User {
    pub name: String,
    pub uid: u32,
    pub gid: u32,
    pub groups: Vec<u32>,
    pub home: String,
}

/// Looks up the names of users and groups by id.
pub struct Names {
    passwd: String,
    group: String,
}

impl Names {
    pub fn read() -> Self {
        Self { passwd: read("/etc/passwd"), group: read("/etc/group") }
    }

    /// Returns the user's and the group's name. An id without a name is returned as a number.
    pub fn of(&self, uid: u32, gid: u32) -> (String, String) {
        let name_in = |table: &str, id: u32| {
            let mut rows = table.lines().map(|line| line.split(':').collect::<Vec<_>>());
            let row = rows.find(|row| row.get(2).and_then(|text| parse_id(text)) == Some(id));
            let name = row.map(|row| row[0]).filter(|name| name.len() <= MAX_NAME_BYTES);
            name.map_or_else(|| id.to_string(), String::from)
        };
        (name_in(&self.passwd, uid), name_in(&self.group, gid))
    }
}

fn read(path: &str) -> String {
    String::from_utf8_lossy(&fs::read(path).unwrap_or_default()).into_owned()
}

impl User {
    pub fn find_on(platform: crate::Platform, name: &str) -> Result<Self, String> {
        use hotcell_protocol::container::USERS;
        let mut user = Self::find(name)?;
        if platform != crate::Platform::MicroVm {
            if !USERS.contains(&user.uid.max(user.gid)) {
                return Err(format!(
                    "a container's ids are below {}; choose another user",
                    USERS.end
                ));
            }
            user.groups.retain(|group| USERS.contains(group));
        }
        Ok(user)
    }

    /// Looks up `USER[:GROUP]`, where each part is a name or a number.
    pub fn find(wanted: &str) -> Result<Self, String> {
        Self::find_in(wanted, &read("/etc/passwd"), &read("/etc/group")).ok_or_else(|| {
            format!(
                "the template has no user \"{}\"; use \"user\", \"root\" or a number",
                escape(wanted.as_bytes())
            )
        })
    }

    fn find_in(wanted: &str, passwd: &str, group: &str) -> Option<Self> {
        let (who, gid) = match wanted.split_once(':') {
            Some((who, name)) => {
                let line = group.lines().find(|line| line.split(':').next() == Some(name));
                (who, Some(parse_id(line.and_then(|line| line.split(':').nth(2)).unwrap_or(name))?))
            }
            None => (wanted, None),
        };
        let listed = passwd
            .lines()
            .filter_map(Self::parse)
            .find(|user| user.name == who || Some(user.uid) == parse_id(who));
        let mut user = listed.or_else(|| {
            let uid = match who {
                "root" => 0,
                "user" => DEFAULT_UID,
                number => parse_id(number)?,
            };
            Some(Self { name: who.into(), uid, gid: uid, groups: Vec::new(), home: "/tmp".into() })
        })?;
        user.gid = gid.unwrap_or(user.gid);
        user.groups = group
            .lines()
            .filter_map(|line| {
                let [_, _, gid, members] = line.split(':').collect::<Vec<_>>().try_into().ok()?;
                parse_id(gid).filter(|_| members.split(',').any(|member| member == user.name))
            })
            .collect();
        Some(user)
    }

    fn parse(line: &str) -> Option<Self> {
        let [name, _, uid, gid, _, home, _] =
            line.split(':').collect::<Vec<_>>().try_into().ok()?;
        let (uid, gid) = (parse_id(uid)?, parse_id(gid)?);
        Some(Self { name: name.into(), uid, gid, groups: Vec::new(), home: home.into() })
    }
}

/// Parses a uid or gid. The largest is refused, because to the kernel it means "leave unchanged".
fn parse_id(text: &str) -> Option<u32> {
    text.parse().ok().filter(|&id| id != u32::MAX)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn users_are_found_by_name_or_number_even_in_an_image_that_lists_none() {
        let passwd = "broken\nuser:x:1000:1000::/home/user:/bin/bash\n";
        let ids = |wanted, passwd| {
            User::find_in(wanted, passwd, "sudo:x:27:other,user\n")
                .map(|user| (user.uid, user.gid, user.groups, user.home))
        };
        assert_eq!(ids("user", passwd), Some((1000, 1000, vec![27], "/home/user".into())));
        assert_eq!(ids("1000:5", passwd), Some((1000, 5, vec![27], "/home/user".into())));
        assert_eq!(ids("user:sudo", passwd).unwrap().1, 27);
        assert_eq!(ids("root", ""), Some((0, 0, vec![], "/tmp".into())));
        assert_eq!(ids("42", ""), Some((42, 42, vec![], "/tmp".into())));
        for unknown in ["nobody", "", "4294967295", "user:x"] {
            assert_eq!(ids(unknown, passwd), None, "{unknown}");
        }
    }
}
