package driver

import (
	"os"
	"slices"
	"strings"
	"testing"

	"google.golang.org/grpc/codes"

	"github.com/hostpath-csi/hostpath-csi/test/rig"
	"github.com/hostpath-csi/hostpath-csi/test/sandbox"
)

func register(name, path string) rig.Spec {
	return rig.Spec{Name: name, Params: rig.Params{"path": path}}
}

// lending prepares a driver that may register what is in its scratch directory, which has srv/db/f.
func lending(t *testing.T) (d *rig.Driver, db string) {
	t.Helper()
	sandbox.NeedMounts(t)
	d = rig.New(t)
	d.Args, db = []string{"--allow-path", d.Dir}, d.Dir+"/srv/db"
	rig.Check(t, os.MkdirAll(db+"/sub", 0o755))
	rig.Write(t, db+"/f", "data")
	return d, db
}

func TestARegisteredDirectoryIsServedAndOnlyForgotten(t *testing.T) {
	d, db := lending(t)
	v := d.Start().Create(register("db", db))
	d.Restart()
	rig.WantFile(t, v.Mount()+"/f", "data")
	v.Unmount()
	rig.Check(t, v.Delete())
	rig.WantFile(t, db+"/f", "data")
	if mode := stat(t, db).Mode & 0o777; mode != 0o755 {
		t.Errorf("its mode became %o", mode)
	}
	d.Create(register("again", db))
}

func TestRootsAncestorsAndOverlapsCannotBeRegistered(t *testing.T) {
	d, db := lending(t)
	d.Start().Create(register("db", db))
	plain := d.Create(rig.Spec{Name: "plain"})
	rig.Check(t, os.Symlink(db, d.Dir+"/alias"))
	rig.Check(t, os.Symlink("/etc", d.Dir+"/escape"))
	d.Restart()
	for code, paths := range map[codes.Code][]string{
		codes.AlreadyExists: {db, db + "/", db + "/sub", d.Dir + "/srv", d.Dir + "/alias"},
		codes.InvalidArgument: {
			"/", "/etc", "srv", d.Dir, d.Dir + "/..", d.Dir + "/escape", d.Dir + "/absent", db + "/f",
			d.DataDir, d.DataDir + "/volumes", d.DataDir + "/trash", plain.Path(),
		},
	} {
		for _, path := range paths {
			_, err := d.TryCreate(register("second", path))
			rig.WantError(t, err, code)
		}
	}
	rig.WantFile(t, db+"/f", "data")
}

func TestARegisteredDirectorySwappedForALinkIsNotMounted(t *testing.T) {
	d, db := lending(t)
	v := d.Start().Create(register("db", db))
	rig.Check(t, os.Rename(db, db+".away"))
	rig.Check(t, os.Symlink("/etc", db))
	rig.WantError(t, v.Stage(), codes.FailedPrecondition)
	wantMounts(t, d.Dir, 0)
}

func TestStaticVolumes(t *testing.T) {
	d, db := lending(t)
	older := d.Start().Create(rig.Spec{Name: "taken"})
	d.Kill()
	d.Args = append(d.Args, "--static", "db="+db, "--static", "taken="+d.Dir+"/srv/other")
	d.Start()
	if ids := d.List(); len(ids) != 2 || !slices.Contains(ids, older.ID) || !strings.Contains(d.Log(), "ignoring a static volume") {
		t.Errorf("volumes are %q, want the older one and db, and a warning", ids)
	}
	v := rig.Volume{ID: "db@n1", Driver: d}
	rig.WantError(t, v.Delete(), codes.FailedPrecondition, "static")
	_, err := v.Expand(rig.GiB)
	rig.WantError(t, err, codes.FailedPrecondition, "static")
	for _, spec := range []rig.Spec{{Name: "db"}, register("db", db), register("other", db+"/sub")} {
		_, err = d.TryCreate(spec)
		rig.WantError(t, err, codes.AlreadyExists)
	}
	rig.WantFile(t, v.Mount()+"/f", "data")
	snapshot, err := v.Snapshot("s", nil)
	rig.Check(t, err)
	rig.WantFile(t, d.Create(rig.Spec{Name: "copy", FromSnapshot: snapshot}).Path()+"/f", "data")

	d.Kill()
	for _, bad := range []string{"Upper=" + db, "db=" + d.Dir, "db=" + older.Path(), "11111111-2222-4333-8444-555555555555=" + db} {
		if d.Args = []string{"--static", bad}; d.TryStart() {
			t.Fatalf("the driver started with --static %s", bad)
		}
	}
}
