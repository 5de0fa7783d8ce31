package driver

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"google.golang.org/grpc/codes"

	"github.com/hostpath-csi/hostpath-csi/test/rig"
	"github.com/hostpath-csi/hostpath-csi/test/sandbox"
)

// scripted starts a driver with the plugin "script".
func scripted(t *testing.T, onCreate, onDelete string, args ...string) *rig.Driver {
	t.Helper()
	d := rig.New(t, args...)
	d.Plugin("script", rig.Script(onCreate, onDelete))
	return d.Start()
}

func script(name string) rig.Spec {
	return rig.Spec{Name: name, Bytes: 10 * rig.MiB, Params: rig.Params{"plugin": "script"}}
}

// wantCalls checks the plugin's runs, as "OPERATION NAME".
func wantCalls(t *testing.T, d *rig.Driver, want ...string) {
	t.Helper()
	var got []string
	for _, call := range d.Calls() {
		got = append(got, strings.Join(strings.Fields(call)[:2], " "))
	}
	if !slices.Equal(got, want) {
		t.Fatalf("the plugin's runs were %q, want %q", got, want)
	}
}

func wantEmpty(t *testing.T, d *rig.Driver) {
	t.Helper()
	if ids, entries := d.List(), d.Entries("volumes"); len(ids)+len(entries) > 0 {
		t.Fatalf("volumes %q and entries %q, want none", ids, entries)
	}
}

// pidIn waits for a plugin to write a process ID into a file of the scratch directory.
func pidIn(t *testing.T, d *rig.Driver, name string) (pid int) {
	t.Helper()
	sandbox.Await(t, "the plugin writes "+name, func() bool {
		text, _ := os.ReadFile(filepath.Join(d.Dir, name))
		pid, _ = strconv.Atoi(strings.TrimSpace(string(text)))
		return pid > 0
	})
	return pid
}

func alive(pid int) bool {
	stat, err := os.ReadFile(fmt.Sprintf("/proc/%d/stat", pid))
	return err == nil && !strings.Contains(string(stat), ") Z ")
}

func TestAPluginGetsTheProtocolsEnvironmentAndNoOther(t *testing.T) {
	dump := `tr '\0' '\n' </proc/$$/environ | sort >"$DHV_PLUGIN_DIR/../env-$1-$#"`
	d := rig.New(t, "--node-pool", "edge")
	d.Env = []string{"DRIVERS_OWN=secret"}
	d.Plugin("script", rig.Script(dump, dump))
	d.Start()
	v := d.Create(rig.Spec{Name: "my vol", Bytes: 1000, Params: rig.Params{
		"plugin": "script", "shared": "true", "csi.storage.k8s.io/pvc/namespace": "team", "path": "$(touch x)",
	}})
	rig.Check(t, v.Delete())
	common := []string{
		"DHV_NAMESPACE=team", "DHV_NODE_ID=n1", "DHV_NODE_POOL=edge", `DHV_PARAMETERS={"path":"$(touch x)"}`, "DHV_PLUGIN_DIR=" + d.PluginDir,
		"DHV_VOLUMES_DIR=" + d.DataDir + "/volumes", "DHV_VOLUME_ID=" + v.UUID(), "DHV_VOLUME_NAME=my vol",
		"PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin",
	}
	for operation, more := range map[string][]string{
		"create": {"DHV_CAPACITY_MAX_BYTES=1048576", "DHV_CAPACITY_MIN_BYTES=1048576"},
		"delete": {"DHV_CREATED_PATH=" + v.Path()},
	} {
		text, err := os.ReadFile(d.Dir + "/env-" + operation + "-1")
		rig.Check(t, err)
		got, want := strings.Split(strings.TrimSpace(string(text)), "\n"), slices.Concat(common, more, []string{"DHV_OPERATION=" + operation})
		if !slices.Equal(slices.Sorted(slices.Values(got)), slices.Sorted(slices.Values(want))) {
			t.Errorf("%s got\n%q, want\n%q", operation, got, want)
		}
	}
}

func TestTheSizeThatIsReported(t *testing.T) {
	d := scripted(t, `bytes=$DHV_VOLUME_NAME; [ "$bytes" != asked ] || bytes=`, "")
	for _, c := range []struct {
		answer            string
		ask, limit, wants int64
	}{
		{"asked", 0, 0, rig.GiB},
		{"0", 10 * rig.MiB, 0, 10 * rig.MiB},
		{"9500000", 10 * rig.MiB, 0, 10 * rig.MiB},
		{"20000000", 10 * rig.MiB, 0, 20000000},
		{"30000000", 10 * rig.MiB, 11 * rig.MiB, 11 * rig.MiB},
	} {
		spec := script(c.answer)
		spec.Bytes, spec.Limit = c.ask, c.limit
		if got := d.Create(spec).Capacity; got != c.wants {
			t.Errorf("an answer of %s to %d..%d gave %d, want %d", c.answer, c.ask, c.limit, got, c.wants)
		}
	}
}

func TestABadAnswerIsRolledBackAndHarmsNoOtherVolume(t *testing.T) {
	answer := func(path string) string { return `mkdir "$dir"; echo "{\"path\":\"` + path + `\"}"; exit` }
	for name, c := range map[string]struct {
		onCreate string
		code     codes.Code
		says     string
	}{
		"garbage":           {`mkdir "$dir"; echo hello; exit`, codes.Internal, "JSON"},
		"silence":           {`mkdir "$dir"; exit`, codes.Internal, "JSON"},
		"flood":             {`mkdir "$dir"; yes`, codes.Internal, "more than"},
		"hang":              {`mkdir "$dir"; sleep 1000 & wait`, codes.Internal, "--plugin-timeout"},
		"crash":             {`mkdir "$dir"; kill -9 $$`, codes.Internal, "killed"},
		"too small":         {`bytes=1000`, codes.Internal, "1000 bytes"},
		"relative path":     {answer("x"), codes.Internal, "not absolute"},
		"missing path":      {answer("/no/such"), codes.Internal, "no such file"},
		"a file":            {answer("$0"), codes.Internal, "is a file"},
		"the root":          {answer("/"), codes.Internal, "overlaps"},
		"volumes directory": {answer("$DHV_VOLUMES_DIR"), codes.Internal, "overlaps"},
		"data directory":    {answer("$DHV_VOLUMES_DIR/.."), codes.Internal, "overlaps"},
		"the trash":         {answer("$DHV_VOLUMES_DIR/../trash"), codes.Internal, "overlaps"},
		"another volume":    {answer("$DHV_PLUGIN_DIR/../link"), codes.AlreadyExists, `"bystander"`},
		"inside another":    {answer("$DHV_PLUGIN_DIR/../link/sub"), codes.AlreadyExists, `"bystander"`},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			timeout := "60s"
			if name == "hang" {
				timeout = "2s"
			}
			d := scripted(t, c.onCreate, "", "--plugin-timeout", timeout)
			bystander := d.Create(rig.Spec{Name: "bystander"})
			rig.Check(t, os.Mkdir(bystander.Path()+"/sub", 0o755))
			rig.Write(t, bystander.Path()+"/sub/f", "kept")
			rig.Check(t, os.Symlink(bystander.Path(), d.Dir+"/link"))

			_, err := d.TryCreate(script("v"))
			rig.WantError(t, err, c.code, c.says)
			wantCalls(t, d, "create v", "delete v")
			if removed := strings.Fields(d.Calls()[1])[2]; filepath.Dir(removed) != d.DataDir+"/volumes" || removed == bystander.Path() {
				t.Errorf("delete was given %s", removed)
			}
			rig.WantFile(t, bystander.Path()+"/sub/f", "kept")
			if entries := d.Entries("volumes"); len(entries) != 1 {
				t.Errorf("entries are %q, want only the bystander's", entries)
			}
			d.Create(rig.Spec{Name: "v"})
		})
	}
}

func TestAPluginThatGivesTwoVolumesOnePathDoesNotGetToDeleteIt(t *testing.T) {
	d := scripted(t, `dir=$DHV_PLUGIN_DIR/../pool`, `rm -rf "$DHV_PLUGIN_DIR/../pool"`)
	d.Create(script("first"))
	rig.Write(t, d.Dir+"/pool/f", "kept")
	_, err := d.TryCreate(script("second"))
	rig.WantError(t, err, codes.AlreadyExists, `"first"`)
	rig.WantFile(t, d.Dir+"/pool/f", "kept")
	d.Create(rig.Spec{Name: "second"})
}

func TestAFailedPluginIsQuotedAndItsDeleteIsNotRun(t *testing.T) {
	d := scripted(t, `case $DHV_VOLUME_NAME in
		json) echo noise >&2; echo '{"error":"pool is full"}' ;;
		stderr) seq 100000 >&2; printf 'the\033 end\n' >&2 ;;
		esac; exit 3`, "")
	_, err := d.TryCreate(script("json"))
	rig.WantError(t, err, codes.Internal, "pool is full", "exit status 3")
	_, err = d.TryCreate(script("stderr"))
	rig.WantError(t, err, codes.Internal, "100000 the end")
	wantCalls(t, d, "create json", "create stderr")
	d.Create(rig.Spec{Name: "json"})
}

func TestAFailedRollbackKeepsTheNameAndIsRetried(t *testing.T) {
	d := scripted(t, `mkdir "$dir"; echo garbage; exit`, `[ -e "$DHV_PLUGIN_DIR/../mended" ] || exit 1`)
	_, err := d.TryCreate(script("v"))
	rig.WantError(t, err, codes.Internal, "will be retried")
	_, err = d.TryCreate(rig.Spec{Name: "v"})
	rig.WantError(t, err, codes.Internal, "name is held")
	if ids := d.List(); len(ids) > 0 {
		t.Errorf("the half-made volume is listed: %q", ids)
	}
	rig.Write(t, d.Dir+"/mended", "")
	d.Restart()
	d.AwaitReplay()
	wantEmpty(t, d)
	d.Create(rig.Spec{Name: "v"})
}

func TestATimeoutKillsTheWholeProcessGroup(t *testing.T) {
	d := scripted(t, `sleep 1000 & echo $! >"$DHV_PLUGIN_DIR/../child"; wait`, "", "--plugin-timeout", "2s")
	_, err := d.TryCreate(script("v"))
	rig.WantError(t, err, codes.Internal, "no answer within 2s")
	if alive(pidIn(t, d, "child")) {
		t.Error("the plugin's child is still running")
	}
}

func TestADaemonThatHoldsStdoutDelaysNothingAndLivesOn(t *testing.T) {
	d := scripted(t, `[ -d "$dir" ] || { sleep 1000 & echo $! >"$DHV_PLUGIN_DIR/../daemon"; }`, "")
	d.Create(script("v"))
	daemon := pidIn(t, d, "daemon")
	defer func() { _ = syscall.Kill(daemon, syscall.SIGKILL) }()
	d.Restart()
	d.AwaitReplay()
	if !alive(daemon) {
		t.Error("the daemon was ended")
	}
}

func TestARunThatOutlivedTheDriverIsEndedFirst(t *testing.T) {
	d := scripted(t, `child=$DHV_PLUGIN_DIR/../child
		if [ ! -e "$child" ]; then env -i sleep 1000 & echo $! >"$child"; wait; fi
		! grep -qs ') [RS] ' "/proc/$(cat "$child")/stat" || exit 1`, "")
	failed := make(chan error)
	go func() {
		_, err := d.TryCreate(script("v"))
		failed <- err
	}()
	child := pidIn(t, d, "child")
	d.Kill()
	if <-failed == nil || !alive(child) {
		t.Fatal("the run did not outlive the driver")
	}
	d.Start()
	d.AwaitReplay()
	if alive(child) || len(d.List()) != 1 {
		t.Errorf("the old run is alive: %t; volumes: %q", alive(child), d.List())
	}
}

func TestPluginsComeFailAndGo(t *testing.T) {
	d := rig.Start(t)
	// A ConfigMap's files are links through a directory of links.
	rig.Check(t, os.Mkdir(d.PluginDir+"/..data", 0o755))
	d.Plugin("..data/script", rig.Script("", ""))
	rig.Check(t, os.Symlink("..data/script", d.PluginDir+"/script"))
	rig.Check(t, os.Symlink("/bin/true", d.PluginDir+"/outside"))
	v := d.Create(script("v"))
	_, err := d.TryCreate(rig.Spec{Name: "x", Params: rig.Params{"plugin": "outside"}})
	rig.WantError(t, err, codes.InvalidArgument, "leaves the plugin directory")

	d.Plugin("..data/script", "#!/bin/sh\necho no zpool >&2; exit 1\n")
	d.Signal(syscall.SIGHUP)
	sandbox.Await(t, "the plugin is unhealthy", func() bool { return strings.Contains(d.Log(), "no zpool") })
	_, err = d.TryCreate(script("w"))
	rig.WantError(t, err, codes.FailedPrecondition, "unhealthy", "no zpool")

	rig.Check(t, os.Remove(d.PluginDir+"/script"))
	if got := v.Problems(); got != "PluginMissing" {
		t.Errorf("health is %q, want PluginMissing", got)
	}
	rig.WantError(t, v.Delete(), codes.FailedPrecondition, "put it back")
	d.Create(rig.Spec{Name: "others work"})
}

func TestPluginsCanRunInTheMountAndIPCNamespacesOfAnotherProcess(t *testing.T) {
	sandbox.NeedMounts(t)
	sandbox.NeedTools(t, "unshare")
	own := fmt.Sprintf("/proc/%d/ns/mnt", os.Getpid())
	d := rig.New(t, "--plugin-mount-ns", own)
	d.Wrapper = []string{"unshare", "--mount", "--ipc", "--propagation", "unchanged"}
	d.Plugin("script", rig.Script(`readlink /proc/$$/ns/mnt /proc/$$/ns/ipc >"$DHV_PLUGIN_DIR/../namespace"`, ""))
	d.Start().Create(script("v"))
	// LVM waits for udev on a semaphore, so a plugin needs the IPC namespace that goes with those mounts.
	want := sandbox.Run(t, "readlink", own, fmt.Sprintf("/proc/%d/ns/ipc", os.Getpid()))
	rig.WantFile(t, d.Dir+"/namespace", want+"\n")
}
