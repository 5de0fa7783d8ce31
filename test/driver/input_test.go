package driver

import (
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"

	"github.com/hostpath-csi/hostpath-csi/test/rig"
	"github.com/hostpath-csi/hostpath-csi/test/sandbox"
)

func TestBadCreatesAreRefusedWithTheCauseAndMakeNothing(t *testing.T) {
	d := scripted(t, "", "")
	for name, c := range map[string]struct {
		spec rig.Spec
		code codes.Code
		says string
	}{
		"no name":              {rig.Spec{}, codes.InvalidArgument, "name"},
		"long name":            {rig.Spec{Name: strings.Repeat("n", 129)}, codes.InvalidArgument, "128"},
		"control in name":      {rig.Spec{Name: "a\x1b[2J"}, codes.InvalidArgument, "control"},
		"large parameters":     {rig.Spec{Name: "v", Params: rig.Params{"k": strings.Repeat("v", 5000)}}, codes.InvalidArgument, "4096"},
		"unknown plugin":       {rig.Spec{Name: "v", Params: rig.Params{"plugin": "nope"}}, codes.InvalidArgument, "mkdir, quota, script"},
		"plugin as a path":     {rig.Spec{Name: "v", Params: rig.Params{"plugin": "../plugins/script"}}, codes.InvalidArgument, "not a path"},
		"unknown parameter":    {rig.Spec{Name: "v", Params: rig.Params{"mdoe": "0700"}}, codes.InvalidArgument, "mode, uid, gid"},
		"bad mode":             {rig.Spec{Name: "v", Params: rig.Params{"mode": "0999"}}, codes.InvalidArgument, "octal"},
		"bad owner":            {rig.Spec{Name: "v", Params: rig.Params{"uid": "-2"}}, codes.InvalidArgument, "uid"},
		"bad switch":           {rig.Spec{Name: "v", Params: rig.Params{"shared": "maybe"}}, codes.InvalidArgument, "true or false"},
		"unknown disk":         {rig.Spec{Name: "v", Params: rig.Params{"disk": "fast"}}, codes.InvalidArgument, "default"},
		"negative size":        {rig.Spec{Name: "v", Bytes: -1}, codes.InvalidArgument, "negative"},
		"size above limit":     {rig.Spec{Name: "v", Bytes: 2, Limit: 1}, codes.OutOfRange, "limit"},
		"size that overflows":  {rig.Spec{Name: "v", Bytes: 1<<63 - 1}, codes.OutOfRange, "ask for less"},
		"multi-node, unshared": {rig.Spec{Name: "v", Mode: csi.VolumeCapability_AccessMode_MULTI_NODE_MULTI_WRITER}, codes.InvalidArgument, "shared=true"},
		"block from mkdir":     {rig.Spec{Name: "v", Block: true, Params: rig.Params{"plugin": "mkdir"}}, codes.InvalidArgument, "image"},
		"path not allowed":     {rig.Spec{Name: "v", Params: rig.Params{"path": d.PluginDir}}, codes.InvalidArgument, "--allow-path"},
		"missing source":       {rig.Spec{Name: "v", FromSnapshot: "nope"}, codes.NotFound, "snapshot"},
		"name with a slash":    {script("../x"), codes.InvalidArgument, "leave out /"},
		"name like a flag":     {script("-rf"), codes.InvalidArgument, "leading"},
		"namespace with dots":  {rig.Spec{Name: "v", Params: rig.Params{"plugin": "script", "namespace": ".."}}, codes.InvalidArgument, "namespace"},
	} {
		t.Run(name, func(t *testing.T) {
			_, err := d.TryCreate(c.spec)
			rig.WantError(t, err, c.code, c.says)
		})
	}
	wantEmpty(t, d)
	wantCalls(t, d)
}

func TestANameIsUniqueAndNeverAPath(t *testing.T) {
	d := rig.Start(t)
	spec := rig.Spec{Name: "../../a b\n$(x)", Bytes: 2 * rig.MiB, Params: rig.Params{"mode": "0750"}}
	ids := make(chan string, 16)
	for range cap(ids) {
		go func() {
			v, _ := d.TryCreate(spec)
			ids <- v.ID
		}()
	}
	v := d.Create(spec)
	for range cap(ids) {
		if id := <-ids; id != v.ID {
			t.Errorf("a racing create gave %q, want %s", id, v.ID)
		}
	}
	d.Restart()
	if again := d.Create(spec); again.ID != v.ID || !slices.Equal(d.Entries("volumes"), []string{v.UUID()}) {
		t.Errorf("after a restart: ID %s and entries %q, want just %s", again.ID, d.Entries("volumes"), v.ID)
	}
	for _, change := range []func(*rig.Spec){
		func(s *rig.Spec) { s.Bytes = 3 * rig.MiB },
		func(s *rig.Spec) { s.Bytes, s.Limit = 0, rig.MiB },
		func(s *rig.Spec) { s.Params = nil },
		func(s *rig.Spec) { s.Params = rig.Params{"mode": "0750", "namespace": "other"} },
		func(s *rig.Spec) { s.FromVolume = v.ID },
		func(s *rig.Spec) { s.Block = true },
	} {
		other := spec
		change(&other)
		_, err := d.TryCreate(other)
		rig.WantError(t, err, codes.AlreadyExists)
	}
	for line := range strings.Lines(d.Log()) {
		if !strings.HasPrefix(line, "20") {
			t.Fatalf("the name broke a log line: %q", line)
		}
	}
}

func TestAnIDWithDotsReachesNothing(t *testing.T) {
	sandbox.NeedMounts(t)
	d := rig.Start(t)
	outside := filepath.Join(d.Dir, "outside")
	rig.Check(t, os.Mkdir(outside, 0o755))
	rig.Write(t, outside+"/f", "kept")
	for _, id := range []string{"../../outside", "../../outside@n1", "..@n1", "@n1", outside} {
		v := rig.Volume{ID: id, Driver: d}
		rig.Check(t, v.Delete())
		rig.Check(t, d.DeleteSnapshot(id))
		rig.WantError(t, v.Publish(d.Dir+"/target", false), codes.NotFound)
		_, err := v.Expand(rig.GiB)
		rig.WantError(t, err, codes.NotFound)
	}
	rig.WantFile(t, outside+"/f", "kept")
}

func TestAnotherNodesVolumeIsUnavailableAndNotDeleted(t *testing.T) {
	d := rig.Start(t)
	v := d.Create(rig.Spec{Name: "v"})
	elsewhere := rig.Volume{ID: v.UUID() + "@n2", Driver: d}
	rig.WantError(t, elsewhere.Delete(), codes.Unavailable, "n2")
	if len(d.List()) != 1 {
		t.Error("the local volume with the same UUID is gone")
	}
}

func TestModeAndOwnerAreExactAndReplayKeepsTheWorkloads(t *testing.T) {
	d := rig.New(t)
	d.Wrapper = []string{"sh", "-c", `umask 277; exec "$@"`, "sh"}
	d.Start()
	for name, want := range map[string]uint32{"": 0o700, "0777": 0o777, "2770": 0o2770} {
		spec := rig.Spec{Name: "v" + name}
		if name != "" {
			spec.Params = rig.Params{"mode": name}
		}
		if got := stat(t, d.Create(spec).Path()).Mode & 0o7777; got != want {
			t.Errorf("mode %q gave %o, want %o", name, got, want)
		}
	}
	sandbox.NeedRoot(t)
	v := d.Create(rig.Spec{Name: "owned", Params: rig.Params{"uid": "1234", "gid": "2345"}})
	if st := stat(t, v.Path()); st.Uid != 1234 || st.Gid != 2345 {
		t.Errorf("owner is %d:%d, want 1234:2345", st.Uid, st.Gid)
	}
	rig.Check(t, os.Chown(v.Path(), 7, 8))
	rig.Check(t, os.Chmod(v.Path(), 0o751))
	d.Restart()
	if st := stat(t, v.Mount()); st.Uid != 7 || st.Gid != 8 || st.Mode&0o7777 != 0o751 {
		t.Errorf("after replay: %d:%d %o, want the workload's 7:8 751", st.Uid, st.Gid, st.Mode&0o7777)
	}
}

func TestAPanicEndsOnlyItsCall(t *testing.T) {
	d := rig.Start(t)
	for _, point := range []string{"call", "create.plugin.after"} {
		d.Arm(point, "panic")
		_, err := d.TryCreate(rig.Spec{Name: point})
		rig.WantError(t, err, codes.Internal, "panicked")
		d.Create(rig.Spec{Name: point})
	}
	if entries := d.Entries("volumes"); len(entries) != 2 {
		t.Errorf("entries are %q, want one for each name", entries)
	}
}

func TestSecretsAreNeitherLoggedNorStored(t *testing.T) {
	sandbox.NeedMounts(t)
	const secret = "hunter2hunter2"
	d := rig.Start(t, "--log-level", "trace")
	req := rig.Spec{Name: "v"}.Request()
	req.Secrets = map[string]string{"password": secret}
	resp, err := d.Controller.CreateVolume(d.Context(), req)
	rig.Check(t, err)
	req.Secrets["large"] = strings.Repeat(secret, 1000)
	_, err = d.Controller.CreateVolume(d.Context(), req)
	rig.WantError(t, err, codes.InvalidArgument, "secrets")
	v := rig.Volume{ID: resp.GetVolume().GetVolumeId(), Driver: d, Spec: rig.Spec{Flags: []string{"password=" + secret}}}
	rig.WantError(t, v.Stage(), codes.InvalidArgument, "password")
	d.Stop()
	if found, _ := exec.Command("grep", "-rl", secret, d.Dir).Output(); len(found) > 0 {
		t.Errorf("the secret is in %s", found)
	}
	if log := d.Log(); !strings.Contains(log, "CreateVolume: name=v id="+v.ID) {
		t.Errorf("the log has no line with the volume's name and ID:\n%s", log)
	}
}

func TestTheSocketAndDirectoriesArePrivate(t *testing.T) {
	d := rig.Start(t)
	for path, want := range map[string]uint32{d.Socket: 0o600, d.DataDir: 0o700, d.DataDir + "/volumes": 0o700, d.DataDir + "/state.db": 0o600} {
		if got := stat(t, path).Mode & 0o7777; got != want {
			t.Errorf("%s has mode %o, want %o", path, got, want)
		}
	}
}

func TestFlagsHaveTwinsInTheEnvironment(t *testing.T) {
	d := rig.New(t)
	d.NodeID = strings.Repeat("a node/", 20)
	d.Env = []string{"HOSTPATH_CSI_DRIVER_NAME=twin.example", "HOSTPATH_CSI_NODE_ID=overridden", "HOSTPATH_CSI_STATIC=a=" + d.Dir + "/a,b=" + d.Dir + "/b"}
	d.Start()
	plugin, err := d.Identity.GetPluginInfo(d.Context(), &csi.GetPluginInfoRequest{})
	rig.Check(t, err)
	node, err := d.Node.NodeGetInfo(d.Context(), &csi.NodeGetInfoRequest{})
	rig.Check(t, err)
	key := node.GetAccessibleTopology().GetSegments()["hostpath.csi.local/node"]
	if plugin.GetName() != "twin.example" || node.GetNodeId() != d.NodeID || len(key) > 63 || !slices.Equal(d.List(), []string{"a@" + key, "b@" + key}) {
		t.Errorf("got driver %q, node %q with key %q, and volumes %q", plugin.GetName(), node.GetNodeId(), key, d.List())
	}
}

func stat(t *testing.T, path string) (st syscall.Stat_t) {
	t.Helper()
	rig.Check(t, syscall.Stat(path, &st))
	return st
}
