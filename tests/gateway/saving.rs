//! However a file is saved, the change goes live, every time, and no route vanishes meanwhile.

use std::fs;

use crate::harness::*;

const HOST: &str = "shop.test";

/// Lays out the first configuration with `save`, then saves three more under traffic.
/// `save` gets the folder, the number of the save from 0, and the text.
#[track_caller]
fn assert_noticed(config: &str, save: impl Fn(&Folder, usize, &str)) {
    let names = ["first", "second", "third", "fourth"];
    let backends = names.map(Backend::named);
    let text = |number: usize| site("shop", HOST, backends[number].address);
    let folder = Folder::empty();
    save(&folder, 0, &text(0));
    let options = Gateway::options().args(&["--config", config]);
    let gateway = options.start_in(folder);
    let traffic = Traffic::connections(gateway.address, HOST);

    for (number, name) in names.iter().enumerate().skip(1) {
        save(&gateway.folder, number, &text(number));
        gateway.wait_until_served_by(HOST, name);
    }

    traffic.finish();
}

/// The same, with `--config` naming the folder and then the file.
#[track_caller]
fn assert_noticed_in_folder_and_file(save: impl Fn(&Folder, usize, &str)) {
    assert_noticed("config", &save);
    assert_noticed(Folder::MAIN, &save);
}

#[test]
fn in_place() {
    assert_noticed_in_folder_and_file(|folder, _, text| folder.write(Folder::MAIN, text));
}

#[test]
fn in_place_keeping_the_size_and_the_time() {
    assert_noticed("config", |folder, _, text| {
        folder.write(Folder::MAIN, format!("{text:1000}"));
        let file = fs::File::open(folder.path(Folder::MAIN)).unwrap();
        file.set_modified(std::time::UNIX_EPOCH).unwrap();
    });
}

#[test]
fn by_rename() {
    assert_noticed_in_folder_and_file(|folder, _, text| folder.replace(Folder::MAIN, text));
}

#[test]
fn by_delete_and_create() {
    assert_noticed_in_folder_and_file(|folder, number, text| {
        if number > 0 {
            folder.remove(Folder::MAIN);
        }
        folder.write(Folder::MAIN, text);
    });
}

#[test]
fn as_vim_does_with_a_backup_and_a_swap_file() {
    assert_noticed_in_folder_and_file(|folder, number, text| {
        folder.write("config/.main.yaml.swp", "not: [yaml");
        if number > 0 {
            folder.rename(Folder::MAIN, "config/main.yaml~");
        }
        folder.write(Folder::MAIN, text);
    });
}

#[test]
fn as_a_config_map_does_by_swapping_its_data_link() {
    assert_noticed_in_folder_and_file(|folder, number, text| {
        folder.write(&format!("config/..version-{number}/main.yaml"), text);
        folder.link("config/..data", &format!("..version-{number}"));
        match number.checked_sub(1) {
            None => folder.link(Folder::MAIN, "..data/main.yaml"),
            Some(old) => {
                fs::remove_dir_all(folder.path(&format!("config/..version-{old}"))).unwrap();
            }
        }
    });
}

#[test]
fn by_replacing_the_folder() {
    assert_noticed_in_folder_and_file(|folder, number, text| {
        folder.write("next/main.yaml", text);
        if number > 0 {
            folder.rename("config", &format!("old-{number}"));
        }
        folder.rename("next", "config");
    });
}

#[test]
fn by_deleting_the_folder_and_making_it_again() {
    assert_noticed_in_folder_and_file(|folder, number, text| {
        if number > 0 {
            fs::remove_dir_all(folder.path("config")).unwrap();
        }
        folder.write(Folder::MAIN, text);
    });
}

#[test]
fn by_pointing_the_folders_symlink_elsewhere_and_then_editing_there() {
    assert_noticed_in_folder_and_file(|folder, number, text| {
        let release = format!("release-{}", number.min(2));
        folder.write(&format!("{release}/main.yaml"), text);
        if number <= 2 {
            folder.link("config", &release);
        }
    });
}

#[test]
fn by_editing_the_target_of_a_symlink() {
    assert_noticed_in_folder_and_file(|folder, number, text| {
        folder.write("elsewhere/routes.yaml", text);
        if number == 0 {
            folder.link(Folder::MAIN, "../elsewhere/routes.yaml");
        }
    });
}

#[test]
fn in_a_subfolder_made_after_the_start() {
    const BLOG: &str = "config/teams/blog/routes.yml";
    let old = Backend::named("old");
    let new = Backend::named("new");
    let gateway = Gateway::start(site("shop", HOST, old.address));

    for (name, backend) in [("old", &old), ("new", &new)] {
        let blog = site("blog", "blog.test", backend.address);
        gateway.folder.write(BLOG, blog);
        gateway.wait_until_served_by("blog.test", name);
    }
    gateway.folder.remove(BLOG);
    gateway.wait_until_served_by("blog.test", "nobody");
}

/// The earlier edit could be the guard that the later one relies on.
#[test]
fn a_save_never_overtakes_an_edit_that_sent_no_event() {
    const BLOG: &str = "config/blog.yaml";
    let old = Backend::named("old");
    let new = Backend::named("new");
    let folder = Folder::with(site("shop", HOST, old.address));
    folder.write(BLOG, site("blog", "blog.test", old.address));
    folder.write("elsewhere/notes", "");
    fs::hard_link(folder.path(Folder::MAIN), folder.path("elsewhere/second-name")).unwrap();
    let gateway = Gateway::options().start_in(folder);

    gateway.folder.write("elsewhere/second-name", site("shop", HOST, new.address));
    gateway.folder.replace(BLOG, site("blog", "blog.test", new.address));

    gateway.wait_until_served_by("blog.test", "new");
    assert_eq!(gateway.who_serves(HOST), "new");
}
