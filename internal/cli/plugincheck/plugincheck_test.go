package plugincheck_test

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/hostpath-csi/hostpath-csi/internal/cli/plugincheck"
	"github.com/hostpath-csi/hostpath-csi/test/sandbox"
)

func TestMain(m *testing.M) { sandbox.Main(m) }

// script writes a sound plugin, in which overrides may redefine any function.
func script(t *testing.T, overrides string) string {
	t.Helper()
	file := filepath.Join(sandbox.Dir(t), "plugin")
	text := `#!/bin/sh
set -e
path=$DHV_VOLUMES_DIR/$DHV_VOLUME_ID size=$DHV_CAPACITY_MIN_BYTES
answer() { printf '{"path":"%s","bytes":%s}' "${1:-$path}" "${2:-0}"; }
fingerprint() { echo '{"version":"1.0.0"}'; }
create() { mkdir -p "$path"; answer; }
delete() { while umount "$path"; do :; done; rm -rf "$DHV_CREATED_PATH"; }
` + overrides + "\n$1\n"
	if err := os.WriteFile(file, []byte(text), 0o700); err != nil {
		t.Fatal(err)
	}
	return file
}

// check runs the checker, which must leave nothing behind whatever the plugin does.
func check(t *testing.T, cfg plugincheck.Config) []plugincheck.Result {
	t.Helper()
	cfg.Dir = sandbox.Dir(t)
	if cfg.Bytes == 0 {
		cfg.Bytes = 16 << 20
	}
	if cfg.Timeout == 0 {
		cfg.Timeout = time.Minute
	}
	results, err := plugincheck.Run(t.Context(), cfg)
	if err != nil {
		t.Fatal(err)
	}
	if left, _ := os.ReadDir(cfg.Dir); len(left) > 0 {
		t.Errorf("the check left %v", left)
	}
	sandbox.Await(t, "the loop devices are gone", func() bool { return len(sandbox.Loops(cfg.Dir)) == 0 })
	return results
}

func expectOnly(t *testing.T, results []plugincheck.Result, skipped ...string) {
	t.Helper()
	for _, r := range results {
		if want := slices.Contains(skipped, r.Check); want != (r.Status == plugincheck.Skip) || !want && r.Status != plugincheck.Pass {
			t.Errorf("got %+v", r)
		}
	}
}

// expectFirst looks at the first result that is neither a pass nor a skip.
func expectFirst(t *testing.T, results []plugincheck.Result, want plugincheck.Result) {
	t.Helper()
	i := slices.IndexFunc(results, func(r plugincheck.Result) bool { return r.Status == plugincheck.Fail || r.Status == plugincheck.Warn })
	if i < 0 || results[i].Check != want.Check || results[i].Status != want.Status || !strings.Contains(results[i].Detail, want.Detail) {
		t.Errorf("want %+v first in %+v", want, results)
	}
	if plugincheck.Passed(results) != (want.Status == plugincheck.Warn) {
		t.Errorf("wrong verdict on %+v", results)
	}
}

func TestTheTmpfsExamplePasses(t *testing.T) {
	sandbox.NeedMounts(t)
	expectOnly(t, check(t, plugincheck.Config{File: "../../../examples/plugins/tmpfs", Parameters: map[string]string{"mode": "0750"}}), "reboot")
}

func TestTheLoopfsExamplePasses(t *testing.T) {
	sandbox.NeedRoot(t)
	sandbox.NeedTools(t, "mkfs.xfs")
	expectOnly(t, check(t, plugincheck.Config{File: "../../../examples/plugins/loopfs", Bytes: 300 << 20}))
}

func TestAPlainDirectoryPluginPasses(t *testing.T) {
	expectOnly(t, check(t, plugincheck.Config{File: script(t, "")}), "reboot")
}

const devicePlugin = `attached() { losetup -nO NAME -j "$path"; }
create() { truncate -s "$size" "$path"; [ -n "$(attached)" ] || losetup -f "$path"; losetup -c "$(attached)"; answer "$(attached)" "$size"; }
delete() { for device in $(attached); do losetup -d "$device"; done; rm -f "$path"; }
`

func TestABlockDevicePluginPasses(t *testing.T) {
	sandbox.NeedRoot(t)
	expectOnly(t, check(t, plugincheck.Config{File: script(t, devicePlugin)}))
}

func TestEachFaultIsNamed(t *testing.T) {
	const mountOnce = `mkdir -p "$path"; mountpoint -q "$path" || `
	for name, c := range map[string]struct {
		check, detail, plugin string
		needs                 func(testing.TB)
	}{
		"no version":     {"fingerprint", "its version is", `fingerprint() { echo '{}'; }`, nil},
		"chatter":        {"create", "messages go to standard error", `create() { echo working; mkdir -p "$path"; answer; }`, nil},
		"flood":          {"create", "printed more than", `create() { yes; }`, nil},
		"messy failure":  {"create", "no delete follows", `create() { touch "$path.img"; exit 1; }`, nil},
		"own error":      {"create", "pool is offline", `create() { echo '{"error":"pool is offline"}'; exit 1; }`, nil},
		"relative path":  {"create", "not absolute", `create() { answer tmp; }`, nil},
		"absent path":    {"create", "no such file", `create() { answer; }`, nil},
		"a file":         {"create", "neither a directory", `create() { touch "$path"; answer; }`, nil},
		"all volumes":    {"create", "the driver's directory", `create() { answer "$DHV_VOLUMES_DIR"; }`, nil},
		"too small":      {"create", "was asked for", `create() { mkdir -p "$path"; answer "$path" 4096; }`, nil},
		"not repeatable": {"create again", "must succeed for a volume that exists", `create() { mkdir "$path"; answer; }`, nil},
		"wipes":          {"create again", "the data is gone", `create() { rm -rf "$path"; mkdir "$path"; answer; }`, nil},
		"moves":          {"create again", "the answer changed", `create() { mkdir -p "$path"; ln -s "$path" "$path.$$"; answer "$path.$$"; }`, nil},
		"one path":       {"second volume", "overlaps another volume", `path=$DHV_VOLUMES_DIR/all`, nil},
		"deletes all":    {"second volume", "destroyed the first", `delete() { rm -rf "${DHV_VOLUMES_DIR:?}"/*; }`, nil},
		"stays small":    {"grow", "did not grow", `create() { mkdir -p "$path"; answer "$path" 16777216; }`, nil},
		"overzealous":    {"grow", "remove only what that run", `create() { [ "$size" = 16777216 ] || { rm -r "$path"; exit 1; }; mkdir -p "$path"; answer; }`, nil},
		"keeps data":     {"delete", "remove what create made", `delete() { :; }`, nil},
		"deletes once":   {"delete again", "a volume that is gone", `delete() { rm -r "$DHV_CREATED_PATH"; }`, nil},
		"false size": {"create", "report the real size",
			`create() { ` + mountOnce + `mount -t tmpfs -o size=1m x "$path"; answer "$path" "$size"; }`, sandbox.NeedMounts},
		"false growth": {"grow", "still holds",
			`create() { ` + mountOnce + `mount -t tmpfs -o "size=$size" x "$path"; answer "$path" "$size"; }`, sandbox.NeedMounts},
		"stacks": {"create again", "stacked", `create() { mkdir -p "$path"; mount --bind "$path" "$path"; answer; }`, sandbox.NeedMounts},
		"stays mounted": {"delete", "mounted or attached",
			`create() { ` + mountOnce + `mount -t tmpfs x "$path"; answer; }; delete() { :; }`, sandbox.NeedMounts},
		"reformats": {"reboot", "the data is gone",
			`create() { ` + mountOnce + `{ mkfs.ext4 -qF "$path.img" 16M >&2; mount "$path.img" "$path"; }; answer; }`, sandbox.NeedRoot},
		"stays attached": {"delete", "mounted or attached", devicePlugin + `delete() { rm -f "$path"; }`, sandbox.NeedRoot},
	} {
		t.Run(name, func(t *testing.T) {
			if c.needs != nil {
				c.needs(t)
			}
			expectFirst(t, check(t, plugincheck.Config{File: script(t, c.plugin)}), plugincheck.Result{Check: c.check, Status: plugincheck.Fail, Detail: c.detail})
		})
	}
}

func TestAHangIsNamed(t *testing.T) {
	results := check(t, plugincheck.Config{File: script(t, `create() { sleep 600; }`), Timeout: time.Second})
	expectFirst(t, results, plugincheck.Result{Check: "create", Status: plugincheck.Fail, Detail: "no answer within 1s"})
}

func TestAnHonestRefusalToGrowIsOnlyAWarning(t *testing.T) {
	results := check(t, plugincheck.Config{File: script(t, `create() { [ "$size" = 16777216 ]; mkdir -p "$path"; answer; }`)})
	expectFirst(t, results, plugincheck.Result{Check: "grow", Status: plugincheck.Warn, Detail: "cannot be expanded"})
}

func TestSomeoneElsesDirectoryIsNeitherWrittenNorDeleted(t *testing.T) {
	theirs := sandbox.Dir(t)
	sandbox.Run(t, "touch", theirs+"/precious")
	results := check(t, plugincheck.Config{File: script(t, `create() { answer `+theirs+`; }`)})
	expectFirst(t, results, plugincheck.Result{Check: "create", Status: plugincheck.Fail, Detail: "left alone"})
	if got := sandbox.Run(t, "ls", "-A", theirs); got != "precious" {
		t.Errorf("the directory holds %q", got)
	}
}

func TestAnInterruptedCheckDeletesItsVolume(t *testing.T) {
	elsewhere := filepath.Join(sandbox.Dir(t), "volume")
	file := script(t, `create() { mkdir `+elsewhere+`; sleep 600; }; delete() { rmdir `+elsewhere+`; }`)
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	done := make(chan error, 1)
	go func() {
		_, err := plugincheck.Run(ctx, plugincheck.Config{File: file, Bytes: 1, Timeout: time.Minute})
		done <- err
	}()
	exists := func() bool {
		_, err := os.Stat(elsewhere)
		return err == nil
	}
	sandbox.Await(t, "the plugin is at work", exists)
	cancel()
	if err := <-done; !errors.Is(err, context.Canceled) || exists() {
		t.Errorf("got %v; the volume exists: %v", err, exists())
	}
}

func TestWhatIsNoExecutableIsRefused(t *testing.T) {
	for _, file := range []string{"absent", ".", "plugincheck.go"} {
		if _, err := plugincheck.Run(t.Context(), plugincheck.Config{File: file}); !errors.Is(err, plugincheck.ErrNoPlugin) {
			t.Errorf("%s: got %v", file, err)
		}
	}
}

func TestTheGuidesPluginPasses(t *testing.T) {
	guide, err := os.ReadFile("../../../docs/writing-a-plugin.md")
	if err != nil {
		t.Fatal(err)
	}
	_, text, _ := strings.Cut(string(guide), "```sh\n")
	text, _, _ = strings.Cut(text, "```")
	file := filepath.Join(sandbox.Dir(t), "plain")
	if err := os.WriteFile(file, []byte(text), 0o700); err != nil {
		t.Fatal(err)
	}
	expectOnly(t, check(t, plugincheck.Config{File: file}), "reboot")
}
