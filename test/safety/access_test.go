package safety

import (
	"os"
	"os/exec"
	"strings"
	"testing"

	"github.com/hostpath-csi/hostpath-csi/test/rig"
	"github.com/hostpath-csi/hostpath-csi/test/sandbox"
)

// These files have ACLs that their modes have narrowed, and lack ones that their directories would hand down.
const withACLs = `set -e; cd "$0"
touch masked wide; setfacl -m u:4321:rw masked wide; chmod 600 masked
mkdir closed; setfacl -m u:4321:rwx closed; chmod 700 closed
mkdir -p team/plain other; touch team/older team/plain/file other/file; setfacl -d -m u:4321:rwx team .; touch team/newer`

func TestAnImportGivesExactlyTheSourcesAccess(t *testing.T) {
	t.Parallel()
	sandbox.NeedTools(t, "bsdtar", "tar", "setfacl")
	const gnu = "tar --xattrs --xattrs-include=* "
	const outOfOrder = " masked wide closed team other team/older other/file team/plain team/newer team/plain/file ."
	for name, command := range map[string]string{
		"bsdtar":                 "bsdtar --format pax -cf - .",
		"bsdtar, out of order":   "bsdtar --format pax -n -cf -" + outOfOrder,
		"GNU tar":                gnu + "-cf - .",
		"GNU tar, out of order":  gnu + "--no-recursion -cf -" + outOfOrder,
		"GNU tar, listing twice": gnu + "-cf - . team",
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			d := newDriver(t).Start()
			source := sandbox.Dir(t)
			sandbox.Run(t, "sh", "-c", withACLs, source)
			// The directory of volumes has an ACL to hand down too.
			sandbox.Run(t, "setfacl", "-d", "-m", "u:1234:rwx", d.DataDir+"/volumes")
			words := strings.Fields(command)
			pack := exec.Command(words[0], words[1:]...)
			pack.Dir = source
			archive, err := pack.Output()
			rig.Check(t, err)
			rig.Check(t, os.WriteFile(d.Dir+"/archive.tar", archive, 0o600))
			d.Run("volume", "import", "imported", d.Dir+"/archive.tar")

			access := func(dir string) string {
				return sandbox.Run(t, "sh", "-c", `cd "$0" && find . | sort | xargs getfacl -n`, dir)
			}
			if got, want := access(rig.Volume{ID: d.List()[0], Driver: d}.Path()), access(source); got != want {
				t.Errorf("the import has\n%s\nand the source\n%s", got, want)
			}
		})
	}
}

func TestProseInASecretFileStopsTheStart(t *testing.T) {
	t.Parallel()
	d := newDriver(t)
	rig.Write(t, d.Dir+"/secret", "\n// The peer secret of this cluster. Do not share it.\n"+d.Run("secret"))
	d.Args = []string{"--peer-listen", "127.0.0.1:9200", "--peer-secret-file", d.Dir + "/secret"}
	wantRefusal(t, d, "line 2")
}
