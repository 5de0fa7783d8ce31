package cli_test

import (
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/hostpath-csi/hostpath-csi/test/rig"
	"github.com/hostpath-csi/hostpath-csi/test/sandbox"
)

func TestImportTakesWhatOrdinaryToolsWrite(t *testing.T) {
	sandbox.NeedTools(t, "bsdtar", "zstd", "xz", "bzip2")
	n := startNode(t)
	n.shell(`
		mkdir old
		head -c 300000 /dev/urandom >old/data
		count=0
		same() {
			count=$((count + 1))
			hostpath-csi volume import "v$count" "$@"
			diff -r old "$(hostpath-csi volume inspect "v$count" --json | jq -r .path)"
		}
		for method in gzip zstd xz bzip2; do
			bsdtar -C old --$method -cf - . >padded
			same <padded
			tar -C old -c . >whole.tar
			$method <whole.tar >named.tar
			same named.tar
			{ head -c 100000 whole.tar | $method; tail -c +100001 whole.tar | $method; } >parts
			same parts
			{ cat named.tar; head -c 4 /dev/zero; } >barely-padded
			same barely-padded
			head -c -30 named.tar >cut
			if hostpath-csi volume import cut cut; then exit 1; fi
		done
		# These names begin as compressed files do.
		for name in BZh HK XG 'x^'; do
			mv old/* "old/$name"
			tar -C old -cf plain.tar "$name"
			same plain.tar
		done
		bsdtar -C old -acf old.zip .`)
	n.fails(exitInvalid, "it is a zip file", "volume", "import", "zipped", "old.zip")
}

func TestExportIsCompressedAsItsNameSays(t *testing.T) {
	sandbox.NeedTools(t, "zstd", "xz", "bzip2")
	n := startNode(t)
	n.fill("notes", "monday")
	n.ok("snapshot", "create", "notes", "first")
	write(t, n.path("notes/file"), "tuesday")
	n.shell(`
		for pair in tar.gz:gzip tgz:gzip TAR.GZ:gzip tar.zst:zstd tar.xz:xz tar.bz2:bzip2; do
			hostpath-csi volume export notes "n.${pair%:*}"
			[ "$(${pair#*:} -d <"n.${pair%:*}" | tar -xO file)" = tuesday ]
		done
		[ "$(hostpath-csi snapshot export first --compress zstd | zstd -d | tar -xO file)" = monday ]
		hostpath-csi volume export notes gz.notes.tar
		[ "$(tar -xO file <gz.notes.tar)" = tuesday ]`)
	n.fails(exitInvalid, "not a zip", "volume", "export", "notes", "n.zip")
	n.fails(exitInvalid, "give gzip", "volume", "export", "notes", "n", "--compress", "rar")
}

func TestASnapshotOfAnImageIsExportedAndStaysAsItWas(t *testing.T) {
	sandbox.NeedRoot(t)
	n := startNode(t)
	n.fill("db", "monday", "--fs", "ext4", "--size", "16MiB")
	n.ok("snapshot", "create", "db", "first")
	n.ok("volume", "unmount", "db")
	n.ok("volume", "delete", "db")
	n.shell(`
		before=$(cksum data/snapshots/*)
		hostpath-csi snapshot export first first.tar.gz
		hostpath-csi volume import again first.tar.gz
		[ "$(cksum data/snapshots/*)" = "$before" ]`)
	n.holds("again", "monday")
}

func TestUnusualArchivesGiveWhatGNUTarGives(t *testing.T) {
	sandbox.NeedRoot(t)
	n := startNode(t)
	n.shell(`
		mkdir -p in/a in/b/thing
		echo one >in/a/thing
		echo two >in/b/thing/inner
		tar -C in/a --format=pax --pax-option=uid=1234,gid=99 -cf global.tar thing
		tar -cf replaced.tar -C in/a thing -C ../b thing
		list() { (cd "$1" && find . -mindepth 1 -printf '%p %y %m %U:%G\n' | sort); }
		for plugin in mkdir image; do
			for name in global replaced; do
				mkdir "want-$name-$plugin"
				tar -C "want-$name-$plugin" --numeric-owner -xf $name.tar
				hostpath-csi volume import "$name-$plugin" $name.tar --plugin $plugin --size 16MiB
				hostpath-csi volume mount "$name-$plugin" got
				diff <(list "want-$name-$plugin") <(list got)
				[ "$(stat -c %a got)" = 700 ]
				hostpath-csi volume unmount "$name-$plugin"
			done
		done
		mkdir raw
		truncate -s 24M raw/volume.img
		tar -C raw -cS . | hostpath-csi volume import raw --block`)
	if got := n.inspect("raw").Bytes; got != 24<<20 {
		t.Errorf("the raw volume has %d bytes", got)
	}
}

func TestAnImportThatDoesNotFitNamesWhatRanOut(t *testing.T) {
	sandbox.NeedRoot(t)
	n := startNode(t)
	n.shell(`mkdir many big; (cd many; seq 4200 | xargs touch); tar -C many -cf many.tar .
		head -c 15M /dev/urandom >big/data; tar -C big -cf big.tar .`)
	n.fails(exitInvalid, "inodes", "volume", "import", "v", "many.tar", "--plugin", "image", "--size", "16MiB")
	n.fails(exitInvalid, "ask for a larger volume", "volume", "import", "v", "big.tar", "--plugin", "image", "--size", "16MiB")
	n.holdsNothing()
}

func TestParametersAreReadAsOrchestratorsSendThem(t *testing.T) {
	sandbox.NeedRoot(t)
	n := startNode(t)
	for _, mode := range []string{"511", "493", "488", "448", "1023", "1528"} {
		n.fails(exitInvalid, "quote it", "volume", "create", "v", "--param", "mode="+mode)
	}
	n.fails(exitInvalid, "leave one of them out", "volume", "create", "v", "--fs", "ext4", "--param", "fsType=xfs")
	for want, flags := range map[string][]string{
		"xfs 700 0:0":  {"--plugin", "image", "--param", "fsType=xfs"},
		"xfs 511 0:0":  {"--fs", "XFS", "--param", "mode=0511"},
		"ext4 755 0:7": {"--fs", "Ext4", "--param", "uid=-1", "--param", "gid=7", "--param", "mode=755"},
	} {
		n.fill(want, "", append(flags, "--size", "300MiB", "--param", "thin=true")...)
		if got := sandbox.Run(t, "findmnt", "-noFSTYPE", n.path(want)) + " " + sandbox.Run(t, "stat", "-c%a %u:%g", n.path(want)); got != want {
			t.Errorf("%q gave %s", flags, got)
		}
	}
	n.create("directory", "--param", "fsType=ext4", "--param", "uid=-1")
}

func TestAPluginThatWasSavedBadlyHasItsCauseNamed(t *testing.T) {
	n, good := newNode(t), rig.Script("", "")
	causes := map[string]string{"crlf": "CRLF", "bom": "byte order mark", "plain": "chmod +x", "bare": "#!", "image": "built-in", "quota": "built-in"}
	for name, script := range map[string]string{
		"crlf": strings.ReplaceAll(good, "\n", "\r\n"), "bom": "\ufeff" + good, "plain": good, "bare": "\n" + good, "image": good, "quota": good,
	} {
		n.Plugin(name, script)
	}
	rig.Check(t, os.Chmod(filepath.Join(n.PluginDir, "plain"), 0o644))
	n.Start()
	report := n.run("doctor").stdout
	for name, cause := range causes {
		if !regexp.MustCompile(`plugin ` + name + ` .*` + regexp.QuoteMeta(cause)).MatchString(report) {
			t.Errorf("doctor does not say %q of %s:\n%s", cause, name, report)
		}
		commands := [][]string{{"plugin", "check", "plugins/" + name}, {"volume", "create", "v", "--plugin", name}}
		if cause == "built-in" {
			commands = commands[:1]
			n.logged("is not used", name)
		}
		for _, args := range commands {
			if r := n.run(args...); r.code == 0 || !strings.Contains(r.stdout+r.stderr, cause) {
				t.Errorf("%q does not say %q: %+v", args, cause, r)
			}
		}
	}
}

func TestEveryNewNameMeetsOneRule(t *testing.T) {
	n := startNode(t)
	n.create("notes")
	n.ok("volume", "export", "notes", "notes.tar")
	for name, cause := range map[string]string{"a\x01b": "control character", "a\u0085": "control character", "a\xff": "UTF-8", strings.Repeat("x", 129): "shorten"} {
		n.fails(exitInvalid, cause, "volume", "create", name)
		n.fails(exitInvalid, cause, "volume", "import", name, "notes.tar")
		n.fails(exitInvalid, cause, "snapshot", "create", "notes", name)
	}
}

func TestNearMissesGetASuggestionOrAQuestion(t *testing.T) {
	n := startNode(t)
	n.fails(exitInvalid, "did you mean expand", "volume", "resize", "x", "--size", "2G")
	n.fails(exitInvalid, "did you mean delete", "snapshot", "rm", "x")
	n.fails(exitInvalid, "did you mean list", "node", "ls", "--json")
	n.fails(exitInvalid, "volume", "mount", "x", "y")
	n.fails(exitInvalid, "unknown flag", "volume", "--size", "2G")
	n.fails(exitInvalid, "10GiB", "volume", "create", "x", "--size", "10")
	n.fails(exitInvalid, "which unit", "volume", "expand", "x", "--size", "2048")
	if got := n.create("x", "--size", "10485760").Bytes; got != 10<<20 {
		t.Errorf("it has %d bytes", got)
	}
}

func TestAClaimNamesItsVolume(t *testing.T) {
	n := startNode(t)
	contains(t, n.ok("volume", "list"), "NAME  PLUGIN")
	v := n.Create(rig.Spec{Name: "pvc-1", Params: rig.Params{"csi.storage.k8s.io/pvc/namespace": "shop", "csi.storage.k8s.io/pvc/name": "db"}})
	n.logged("CreateVolume", "shop/db")
	n.Restart()
	n.ok("snapshot", "create", "shop/db", "first")
	for _, args := range [][]string{{"volume", "list"}, {"volume", "list", "--json"}, {"volume", "inspect", "shop/db"}, {"snapshot", "list"}, {"__complete", "volume", "inspect", "shop"}} {
		contains(t, n.ok(args...), "shop/db")
	}
	contains(t, n.get("/metrics", http.StatusOK), `hostpath_csi_volume_claim_info{id="`+v.ID+`",name="pvc-1",plugin="mkdir",claim_namespace="shop",claim="db"} 1`)
	n.ok("volume", "delete", "shop/db")
	n.logged("DeleteVolume", "shop/db")
}
