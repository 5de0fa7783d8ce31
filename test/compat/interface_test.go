//go:build e2e

package compat

import (
	"bytes"
	"encoding/json"
	"fmt"
	"io"
	"maps"
	"net/http"
	"os"
	"regexp"
	"slices"
	"strings"
	"testing"

	"go.yaml.in/yaml/v3"

	"github.com/hostpath-csi/hostpath-csi/internal/api/admin/adminpb"
	"github.com/hostpath-csi/hostpath-csi/test/rig"
	"github.com/hostpath-csi/hostpath-csi/test/rig/restic"
	"github.com/hostpath-csi/hostpath-csi/test/sandbox"
)

// names is a set of things that users' scripts may refer to.
type names map[string]bool

// wantKept fails the test for each name of the release that is gone. The example proves that the names were really read.
func wantKept(t *testing.T, example string, old, current names) {
	t.Helper()
	if !old[example] {
		t.Fatalf("%q is not among the release's %q", example, slices.Sorted(maps.Keys(old)))
	}
	for _, name := range slices.Sorted(maps.Keys(old)) {
		if !current[name] {
			t.Errorf("%s has gone", name)
		}
	}
}

func (n names) addMatches(prefix, pattern, text string) {
	for _, match := range regexp.MustCompile(pattern).FindAllStringSubmatch(text, -1) {
		n[prefix+match[1]] = true
	}
}

// addFields adds the path and the type of each value in a decoded JSON or YAML document, which has no fixed shape.
func (n names) addFields(path string, value any) {
	switch value := value.(type) {
	case map[string]any:
		for key, field := range value {
			n.addFields(path+"."+key, field)
		}
	case []any:
		for _, item := range value {
			n.addFields(path+"[]", item)
		}
	}
	n[fmt.Sprintf("%s %T", path, value)] = true
}

func (n names) addCommand(t *testing.T, binary string, words ...string) {
	help := sandbox.Run(t, binary, slices.Concat(words, []string{"--help"})...)
	command := strings.Join(words, " ")
	n[command] = true
	n.addMatches(command+" ", `(?m)^ +(?:-\w, )?(--[a-z-]+)`, help)
	n.addMatches(command+" ", `(?m)^ +(-\w), --`, help)
	if _, aliases, found := strings.Cut(help, "\nAliases:\n"); found {
		aliases, _, _ = strings.Cut(aliases, "\n")
		n.addMatches(command+" as ", `(\w+)`, aliases)
	}
	_, list, _ := strings.Cut(help, "Available Commands:\n")
	list, _, _ = strings.Cut(list, "\n\n")
	for line := range strings.Lines(list) {
		n.addCommand(t, binary, slices.Concat(words, strings.Fields(line)[:1])...)
	}
}

func TestNoCommandOrFlagHasGone(t *testing.T) {
	old, current := names{}, names{}
	old.addCommand(t, releasedBinary(t))
	current.addCommand(t, rig.Binary())
	wantKept(t, "volume create --size", old, current)
}

// printedNames takes a driver through every command that prints JSON, and returns those fields and its metrics.
func printedNames(t *testing.T, binary, address string) (fields, metrics names) {
	repository := restic.InDirectory(t, sandbox.Dir(t)).Prepare()
	fleet := rig.NewFleet(t)
	d, standby := fleet.Add(rig.OnBtrfs, repository.Flags()...), fleet.Add(rig.OnBtrfs)
	useBinary(d.Driver, binary)
	useBinary(standby.Driver, binary)
	addPlugins(d.Driver)
	d.Args = append(d.Args, "--http-listen", address, "--disk", "lost="+d.Dir+"/lost", "--keep-deleted", "1h")
	fleet.Start()
	fields, metrics = names{}, names{}
	run := func(command string, args ...string) {
		t.Helper()
		out, _ := d.OfflineCommand(slices.Concat(strings.Fields(command), args, []string{"--json"})...).Output() // Some report a failure.
		var printed any
		if err := json.NewDecoder(bytes.NewReader(out)).Decode(&printed); err != nil {
			t.Fatalf("%s: %v\n%s", command, err, out)
		}
		fields.addFields(command+" ", printed)
	}
	// Fields and metrics that tell of trouble show only while there is some.
	d.CreateOn(rig.Spec{Name: "lost", Params: rig.Params{"disk": "lost"}}, "n1")
	rig.Check(t, os.RemoveAll(d.Dir+"/lost"))
	protected := fill(t, d.CreateOn(rig.Spec{Name: "ext4", Bytes: 16 * rig.MiB, Params: rig.Params{"plugin": "image", "standbys": "1"}}, "n1"))
	_, err := protected.ChangeHomes(adminpb.ChangeHomesRequest_SYNC, "")
	rig.Check(t, err)
	run("snapshot group", "together", "ext4")
	run("backup create", "ext4")
	rig.Check(t, protected.Modify(rig.Params{"snapshot-schedule": "weekly=1", "backup-schedule": "weekly=1"}))
	rig.Check(t, d.CreateOn(rig.Spec{Name: "deleted"}, "n1").Delete())
	run("volume create", "plugged", "--node", "n1", "--plugin", "by-id", "--param", "key=value")
	run("snapshot create", "plugged", "saved")
	run("volume create", "restored", "--from", "saved", "--node", "n1")
	d.Run("volume", "export", "plugged", d.Dir+"/archive.tar")
	run("volume import", "imported", d.Dir+"/archive.tar")
	for _, name := range []string{"lost", "ext4", "restored"} {
		run("volume inspect", name)
	}
	for _, command := range []string{"status", "volume list", "volume list --deleted", "backup list", "snapshot list", "node list", "plugin list", "doctor"} {
		run(command)
	}
	run("plugin check", d.PluginDir+"/tmpfs")

	sandbox.Await(t, "the metrics have the volumes", func() bool {
		answer, err := http.Get("http://" + address + "/metrics")
		rig.Check(t, err)
		defer func() { _ = answer.Body.Close() }()
		text, err := io.ReadAll(answer.Body)
		rig.Check(t, err)
		metrics.addMatches("", `(?m)^# TYPE (hostpath_csi_.*)$`, string(text))
		for _, series := range regexp.MustCompile(`(?m)^(hostpath_csi_\w+)\{(.*)\}`).FindAllStringSubmatch(string(text), -1) {
			metrics.addMatches(series[1]+" by ", `(\w+)="`, series[2])
		}
		return metrics["hostpath_csi_volume_size_bytes gauge"] && metrics["hostpath_csi_volume_last_backup_bytes gauge"]
	})

	d.Run("state", "backup", d.Dir+"/backup")
	d.Stop()
	run("state check")
	run("state rebuild")
	run("state restore", d.Dir+"/backup")
	return fields, metrics
}

func TestNoJSONFieldOrMetricHasGone(t *testing.T) {
	t.Parallel()
	oldFields, oldMetrics := printedNames(t, releasedBinary(t), "127.0.0.1:9001")
	fields, metrics := printedNames(t, rig.Binary(), "127.0.0.1:9002")
	wantKept(t, "volume list [].problems[].reason string", oldFields, fields)
	wantKept(t, "hostpath_csi_disk_problem by reason", oldMetrics, metrics)
}

// Between them, these volumes have every parameter that the release's manual shows.
func TestNoParameterHasGone(t *testing.T) {
	t.Parallel()
	documented := names{}
	documented.addMatches("", "(?m)^\\| `([a-z-]+)`", section(t, read(t, released(t, "docs/plugins.md")), "## The driver's parameters"))
	fleet := rig.NewFleet(t)
	lent := sandbox.Dir(t)
	d := fleet.Add(rig.OnXFS, append(restic.InDirectory(t, sandbox.Dir(t)).Prepare().Flags(), "--allow-path", lent)...)
	fleet.Add(rig.OnXFS)
	fleet.Start()
	rig.Check(t, os.Mkdir(lent+"/data", 0o755))
	accepted := names{}
	for name, parameters := range map[string]rig.Params{
		"directory":  {"plugin": "mkdir", "mode": "0750", "uid": "1", "gid": "2", "shared": "true", "disk": "default", "namespace": "shop", "volatile": "false"},
		"registered": {"path": lent + "/data"},
		"image": {
			"plugin": "image", "thin": "true", "snapshot-schedule": "15m=4,daily=7", "backup-schedule": "daily=7,weekly=4",
			"standbys": "1", "standby-nodes": "n1,n2", "sync-interval": "30s", "failover": "auto",
		},
	} {
		d.CreateOn(rig.Spec{Name: name, Bytes: 16 * rig.MiB, Params: parameters}, "n1")
		for key := range parameters {
			accepted[key] = true
		}
	}
	wantKept(t, "sync-interval", documented, accepted)
}

// section returns the text of a Markdown page from a heading to the next.
func section(t *testing.T, page, heading string) string {
	_, text, found := strings.Cut(page, "\n"+heading+"\n")
	if !found {
		t.Fatalf("the page has no %q", heading)
	}
	text, _, _ = strings.Cut(text, "\n#")
	return text
}

func read(t *testing.T, path string) string {
	t.Helper()
	text, err := os.ReadFile(path)
	rig.Check(t, err)
	return string(text)
}

func TestNoChartValueHasGone(t *testing.T) {
	sandbox.NeedTools(t, "helm")
	const chart = "deploy/k8s/chart"
	valuesIn := func(dir string) names {
		var defaults any
		rig.Check(t, yaml.Unmarshal([]byte(read(t, dir+"/values.yaml")), &defaults))
		found := names{}
		found.addFields("", defaults)
		// Some values have no default, and only the schema names them.
		found.addMatches("the schema's ", `"(\w+)": *\{`, read(t, dir+"/values.schema.json"))
		return found
	}
	wantKept(t, ".plugins.timeout string", valuesIn(released(t, chart)), valuesIn(rig.Source(chart)))
	sandbox.Run(t, "helm", "template", rig.Source(chart),
		"--values", released(t, chart+"/values.yaml"), "--values", released(t, "deploy/k8s/examples/values.yaml"))
}

func TestNoVariableOfTheNomadJobHasGone(t *testing.T) {
	const job, pattern = "deploy/nomad/hostpath-csi.nomad.hcl", `(?m)^variable "(\w+)"`
	old, current := names{}, names{}
	old.addMatches("", pattern, read(t, released(t, job)))
	current.addMatches("", pattern, read(t, rig.Source(job)))
	wantKept(t, "data_dir", old, current)
}
