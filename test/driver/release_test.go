package driver

import (
	"bytes"
	"os"
	"testing"

	"github.com/hostpath-csi/hostpath-csi/test/rig"
	"github.com/hostpath-csi/hostpath-csi/test/sandbox"
)

// The archive is a data directory as the first release left it, and is never made again. Each volume holds
// its own name, and has a snapshot named of-NAME.
func TestADataDirectoryOfFormat1OpensWhole(t *testing.T) {
	sandbox.NeedRoot(t)
	sandbox.NeedTools(t, "mkfs.ext4", "tar")
	for _, from := range []string{"its state", "its record log"} {
		t.Run(from, func(t *testing.T) {
			d := rig.New(t)
			sandbox.Run(t, "tar", "-C", d.Dir, "-xzf", rig.Source("test/driver/testdata/format1.tar.gz"))
			if from == "its record log" {
				rig.Check(t, os.Remove(d.DataDir+"/state.db"))
				sandbox.Run(t, rig.Binary(), "state", "rebuild", "--data-dir", d.DataDir, "--node-id", d.NodeID)
			}
			d.Start()
			run := func(args ...string) {
				if out, err := d.Command(args...).CombinedOutput(); err != nil {
					t.Fatalf("%q: %v\n%s", args, err, out)
				}
			}
			for name, file := range map[string]string{"directory": "/f", "ext4": "/f", "raw": ""} {
				run("volume", "create", "restored-"+name, "--from", "of-"+name)
				for _, volume := range []string{name, "restored-" + name} {
					run("volume", "mount", volume, d.Dir+"/"+volume)
					if data, err := os.ReadFile(d.Dir + "/" + volume + file); err != nil || string(bytes.TrimRight(data, "\x00")) != name {
						t.Errorf("%s holds %.20q (%v), want %q", volume, data, err, name)
					}
				}
			}
		})
	}
}
