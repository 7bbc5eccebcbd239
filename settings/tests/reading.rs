//! Reading settings in the forms that users write, and refusing the rest.

use dryserve_settings::{
    GivenValue, SettingType, from_map, from_values, heading, settings_of, to_args, to_map,
};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
enum Order {
    /// By arrival
    #[serde(alias = "fcfs")]
    FirstCome,
    Shortest,
}

#[derive(Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
#[schemars(transform = heading("Queue"))]
struct Example {
    /// The most requests
    /// in a batch.
    #[schemars(range(min = 1, max = 8), extend("aliases" = ["seqs"]))]
    max_seqs: Option<u32>,
    order: Option<Order>,
    #[schemars(extend("comma_separated" = true))]
    weights: Vec<f64>,
    limit: Vec<String>,
    cache: Option<bool>,
}

fn read(keys: Value) -> Result<Example, String> {
    from_map(keys.as_object().unwrap()).map_err(|error| error.to_string())
}

#[test]
fn the_list_of_settings_has_what_the_fields_declare() {
    let settings = settings_of::<Example>();
    assert_eq!(settings[0].help, "The most requests in a batch");
    assert_eq!(settings[0].heading.as_deref(), Some("Queue"));
    assert_eq!(
        settings[0].value_type,
        SettingType::Integer { min: 1, max: 8 }
    );
    assert!(matches!(&settings[1].value_type, SettingType::Choice(names) if names.len() == 2));
    assert!(settings[2].is_list && settings[2].value_type == SettingType::Number);
    assert_eq!(settings[4].value_type, SettingType::OptionalSwitch);
}

#[test]
fn any_form_of_a_value_is_read_and_written_back_as_flags() {
    let keys = json!({
        "SEQS": "4", "order": "FCFS", "weights": ["1,-2.5", 3], "limit": {"a": 1.0}, "cache": false,
    });
    let args = to_args(&to_map(&read(keys).unwrap())).join(" ");
    assert_eq!(
        args,
        "--max-seqs 4 --order first-come --weights 1 --weights=-2.5 --weights 3 --limit a=1 --cache=false"
    );
}

#[test]
fn a_wrong_value_names_its_setting_and_the_cure() {
    let cases = [
        (json!({"max_seq": 1}), "did you mean `max_seqs`?"),
        (
            json!({"max_seqs": 9}),
            "'--max-seqs': give a whole number from 1 to 8",
        ),
        (json!({"max_seqs": 1.5}), "invalid value '1.5'"),
        (json!({"max_seqs": [1, 2]}), "takes one value"),
        (json!({"max_seqs": 1, "seqs": 2}), "set twice"),
        (json!({"order": "shortst"}), "did you mean `shortest`?"),
        (json!({"weights": "nan"}), "give a finite number"),
        (json!({"limit": true}), "is not a switch"),
        (json!({"cache": 1}), "give true or false"),
    ];
    for (keys, cure) in cases {
        let message = read(keys).unwrap_err();
        assert!(message.contains(cure), "{message}");
    }
}

#[test]
fn an_override_replaces_a_files_whole_list_and_its_errors_have_a_place() {
    let in_file = |value: Value| GivenValue {
        place: Some("a.toml, line 3".to_owned()),
        ..GivenValue::new("weights", value)
    };
    let overrides = [GivenValue::new("weights", 7)];
    let example: Example = from_values(&[in_file(json!([1, 2]))], &overrides).unwrap();
    assert_eq!(example.weights, [7.0]);
    let error = from_values::<Example>(&[in_file(json!("x"))], &overrides).unwrap_err();
    assert!(
        error
            .to_string()
            .starts_with("a.toml, line 3: invalid value 'x'")
    );
}
