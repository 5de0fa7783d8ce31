package examples_test

import (
	"fmt"
	"os"
	"os/exec"
	"strings"
	"testing"

	"github.com/hostpath-csi/hostpath-csi/test/rig"
	"github.com/hostpath-csi/hostpath-csi/test/sandbox"
)

func TestLoopfsSurvivesAReboot(t *testing.T) {
	for _, filesystem := range []string{"xfs", "ext4"} {
		d := start(t, "loopfs")
		v := d.Create(rig.Spec{Name: "v", Bytes: 300 * rig.MiB, Params: rig.Params{"plugin": "loopfs", "filesystem": filesystem, "uid": "7", "gid": "8"}})
		rig.Write(t, v.Mount()+"/f", "kept")
		d.Reboot()
		rig.WantFile(t, v.Mount()+"/f", "kept")
		if entries := sandbox.Run(t, "ls", "-A", v.Target()); entries != "f" {
			t.Errorf("the volume holds %q", entries)
		}
		if got := sandbox.Run(t, "findmnt", "-noFSTYPE", v.Target()) + sandbox.Run(t, "stat", "-c-%u:%g", v.Target()); got != filesystem+"-7:8" {
			t.Errorf("got %s", got)
		}
	}
}

func TestLoopfsNeverReplacesALostOrDamagedImage(t *testing.T) {
	for name, harm := range map[string]string{"lost": `rm "$0"`, "blank": `truncate -s 0 "$0"; truncate -s 16M "$0"`} {
		t.Run(name, func(t *testing.T) {
			d := start(t, "loopfs")
			v := d.Create(rig.Spec{Name: "v", Bytes: 16 * rig.MiB, Params: rig.Params{"plugin": "loopfs"}})
			d.Kill()
			sandbox.Release(d.Dir)
			sandbox.Await(t, "the loop device is gone", func() bool { return len(sandbox.Loops(d.Dir)) == 0 })
			sandbox.Run(t, "sh", "-c", harm, v.Path()+"/image")
			sums := func() string { return sandbox.Run(t, "find", v.Path(), "-type", "f", "-exec", "cksum", "{}", "+") }
			before := sums()
			d.Start()
			if v.Stage() == nil && v.Publish(v.Target(), false) == nil {
				t.Error("the volume was mounted")
			}
			if after := sums(); after != before {
				t.Errorf("its files changed from\n%s\nto\n%s", before, after)
			}
			rig.Check(t, v.Delete())
			wantNothingLeft(t, d)
		})
	}
}

// loopfs runs the plugin as Nomad does for a volume without parameters. Programs in shims come first.
func loopfs(volumes, shims, operation string, bytes int64) (string, error) {
	cmd := exec.Command(rig.Source("examples/plugins/loopfs"), operation)
	cmd.Env = []string{
		"PATH=" + shims + ":" + os.Getenv("PATH"), "DHV_OPERATION=" + operation, "DHV_VOLUMES_DIR=" + volumes, "DHV_VOLUME_ID=id",
		"DHV_PARAMETERS=null", fmt.Sprint("DHV_CAPACITY_MIN_BYTES=", bytes), "DHV_CAPACITY_MAX_BYTES=0",
	}
	out, err := cmd.CombinedOutput()
	return string(out), err
}

func TestLoopfsRecoversFromAKillAtEachStep(t *testing.T) {
	needs(t, "loopfs")
	for _, step := range []string{"fallocate", "mkfs.xfs", "mount", "chmod", "mv", "losetup", "xfs_growfs"} {
		t.Run(step, func(t *testing.T) {
			volumes, shims := sandbox.Dir(t), sandbox.Dir(t)
			sandbox.Run(t, "sh", "-c", `printf '#!/bin/sh\nkill -KILL $PPID\n' >"$0"; chmod +x "$0"`, shims+"/"+step)
			kills := 0
			for _, bytes := range []int64{300 * rig.MiB, 400 * rig.MiB} {
				if _, err := loopfs(volumes, shims, "create", bytes); err != nil {
					kills++
				}
				if out, err := loopfs(volumes, "/absent", "create", bytes); err != nil || !strings.Contains(out, fmt.Sprint(`"bytes":`, bytes)) {
					t.Fatalf("got %v: %s", err, out)
				}
				rig.Write(t, fmt.Sprint(volumes, "/id/mnt/", bytes), "kept")
			}
			rig.WantFile(t, fmt.Sprint(volumes, "/id/mnt/", 300*rig.MiB), "kept")
			if mode, mounts := sandbox.Run(t, "stat", "-c%a", volumes+"/id/mnt"), sandbox.Mounts(volumes); kills == 0 || mode != "700" || len(mounts) != 1 {
				t.Errorf("after %d kills: mode %s, mounts %q", kills, mode, mounts)
			}
			sandbox.Run(t, "fallocate", "-l", "280M", volumes+"/id/mnt/big")
		})
	}
}

func TestLoopfsOnAFullDiskHarmsNothing(t *testing.T) {
	needs(t, "loopfs")
	volumes := sandbox.Dir(t)
	sandbox.Run(t, "mount", "-t", "tmpfs", "-o", "size=32m", "tmpfs", volumes)
	refused := func() {
		if out, err := loopfs(volumes, "/absent", "create", 64*rig.MiB); err == nil || !strings.Contains(out, "no room") {
			t.Errorf("got %v: %s", err, out)
		}
	}
	refused()
	if left := sandbox.Run(t, "ls", "-A", volumes); left != "" {
		t.Errorf("the failed create left %q", left)
	}
	if out, err := loopfs(volumes, "/absent", "create", 16*rig.MiB); err != nil {
		t.Fatalf("%v: %s", err, out)
	}
	rig.Write(t, volumes+"/id/mnt/f", "kept")
	refused()
	rig.WantFile(t, volumes+"/id/mnt/f", "kept")
	if out, err := loopfs(volumes, "/absent", "delete", 0); err != nil {
		t.Fatalf("%v: %s", err, out)
	}
	sandbox.Await(t, "the loop device is gone", func() bool { return len(sandbox.Loops(volumes)) == 0 })
}
