package cli

import (
	"cmp"
	"flag"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/hostpath-csi/hostpath-csi/internal/cli/archive"
	"github.com/hostpath-csi/hostpath-csi/internal/cli/command"
	"github.com/hostpath-csi/hostpath-csi/internal/cli/display"
	"github.com/hostpath-csi/hostpath-csi/internal/server"
)

const referenceFile = "../../docs/cli.md"

var update = flag.Bool("update", false, "rewrite "+referenceFile)

func TestReferenceIsGeneratedFromTheCode(t *testing.T) {
	// The page gives root's defaults, whoever generates it.
	want := strings.NewReplacer(
		server.DefaultEndpoint(), "unix:///run/hostpath-csi/csi.sock",
		server.DefaultDataDir(), "/var/lib/hostpath-csi",
		server.DefaultPluginDir(), "/etc/hostpath-csi/plugins",
	).Replace(reference())
	if *update {
		if err := os.WriteFile(referenceFile, []byte(want), 0o644); err != nil {
			t.Fatal(err)
		}
	}
	if got, err := os.ReadFile(referenceFile); err != nil || string(got) != want {
		t.Errorf("docs/cli.md is not what the code says: run `make docs` (%v)", err)
	}
}

func TestExamplesAreValidCommands(t *testing.T) {
	for _, cmd := range leaves(rootCommand()) {
		if cmd.Example == "" {
			t.Errorf("%s has no example", cmd.CommandPath())
		}
		for line := range strings.Lines(cmd.Example) {
			_, line, _ = strings.Cut(line, "hostpath-csi ")
			if err := checkCommand(rootCommand(), line); err != nil {
				t.Errorf("example %q: %v", line, err)
			}
		}
	}
}

func TestTheManualsCommandsAreValid(t *testing.T) {
	pages, _ := filepath.Glob("../../docs/*.md")
	invocation := regexp.MustCompile(`(?m)^ *(hostpath-csi|nomad-hostpath|kubectl hostpath) ([a-z].*)`)
	substitution := regexp.MustCompile(`"\$\([^)]*\)"`)
	checked := 0
	for _, page := range append(pages, "../../README.md") {
		text, err := os.ReadFile(page)
		if err != nil {
			t.Fatal(err)
		}
		if page == referenceFile {
			continue
		}
		for _, found := range invocation.FindAllStringSubmatch(substitution.ReplaceAllString(strings.ReplaceAll(string(text), "\\\n", ""), "1GiB"), -1) {
			checked++
			root := remoteRoot
			if found[1] == "hostpath-csi" {
				root = rootCommand
			}
			if err := checkCommand(root(), found[2]); err != nil {
				t.Errorf("%s has %q: %v", page, found[0], err)
			}
		}
	}
	if checked < 100 {
		t.Errorf("only %d commands were found", checked)
	}
}

// checkCommand parses what follows the program's name in a line for the shell.
func checkCommand(root *cobra.Command, line string) error {
	if end := strings.IndexAny(line, "|&><#)\\"); end >= 0 {
		line = line[:end]
	}
	cmd, args, err := root.Find(strings.Fields(line))
	if err != nil {
		return err
	}
	if cmd.HasSubCommands() {
		return fmt.Errorf("%s has no command %q", cmd.CommandPath(), args)
	}
	if err := cmd.ParseFlags(args); err != nil {
		return err
	}
	return cmd.ValidateArgs(cmd.Flags().Args())
}

func leaves(cmd *cobra.Command) (all []*cobra.Command) {
	if !cmd.HasSubCommands() && !cmd.Hidden {
		return []*cobra.Command{cmd}
	}
	for _, sub := range cmd.Commands() {
		all = append(all, leaves(sub)...)
	}
	return all
}

// sharedHelp is the text that ends the help of several commands. The page has each once, under its title.
var sharedHelp = []struct{ title, text string }{
	{"Names", command.ReferenceHelp},
	{"Sizes", display.SizeHelp},
	{"Archives", archive.ExportHelp},
	{"A stopped driver", offlineHelp},
	{"The orchestrator's record", command.RecordHelp},
}

const (
	// leastSharers is how many commands must have a flag for the page to explain it only once.
	leastSharers = 3
	indexWidth   = 160
)

// flagHelp is a flag with its argument, and what it means.
type flagHelp struct{ name, syntax, meaning string }

func flagsOf(cmd *cobra.Command) (all []flagHelp) {
	cmd.Flags().VisitAll(func(f *pflag.Flag) {
		if argument, usage := pflag.UnquoteUsage(f); !f.Hidden {
			all = append(all, flagHelp{"--" + f.Name, strings.TrimSpace("--" + f.Name + " " + argument), prose(usage) + defaultOf(f)})
		}
	})
	return all
}

func (f flagHelp) item() string { return "- `" + f.syntax + "`: " + f.meaning + "\n" }

// sharedFlags returns the flags that many commands have. Of those with one name, it takes the commonest meaning.
func sharedFlags(commands []*cobra.Command) map[string]flagHelp {
	counts, shared := map[flagHelp]int{}, map[string]flagHelp{}
	for _, cmd := range commands {
		for _, f := range flagsOf(cmd) {
			if counts[f]++; counts[f] >= leastSharers && counts[f] > counts[shared[f.name]] {
				shared[f.name] = f
			}
		}
	}
	return shared
}

func linkTo(text, title string) string {
	return "[" + text + "](#" + strings.NewReplacer(" ", "-", "'", "").Replace(strings.ToLower(title)) + ")"
}

func reference() string {
	root := rootCommand()
	commands := leaves(root)
	shared := sharedFlags(commands)
	records, _, _ := remoteRoot().Find([]string{"records", "update"})

	var page strings.Builder
	fmt.Fprintf(&page, "<!-- Generated from the code by `make docs`. -->\n# The command line\n\n%s\n\n%s", prose(root.Long), index(root))
	fmt.Fprintf(&page, "- only in `kubectl hostpath` and `nomad-hostpath`: %s\n", linkTo(nameOf(records), nameOf(records)))
	page.WriteString("\n## Shared flags\n\nA command's usage line names those of these that it takes. Its `--help` has more examples.\n\n")
	for _, name := range slices.Sorted(maps.Keys(shared)) {
		page.WriteString(shared[name].item())
	}
	for _, help := range sharedHelp {
		fmt.Fprintf(&page, "\n## %s\n\n%s\n", help.title, prose(help.text))
	}
	for _, cmd := range append(commands, records) {
		page.WriteString(section(cmd, shared))
	}
	return page.String()
}

// index links to every command, with one item for each group.
func index(root *cobra.Command) string {
	item := func(label, prefix string, commands []*cobra.Command) string {
		text, width := "- "+label+":", len(label)
		for _, cmd := range commands {
			link := linkTo(strings.TrimPrefix(nameOf(cmd), prefix), nameOf(cmd))
			if width += len(link); width > indexWidth {
				text, width = text+"\n ", len(link)
			}
			text += " " + link + ","
		}
		return strings.TrimSuffix(text, ",") + "\n"
	}
	var groups strings.Builder
	var single []*cobra.Command
	for _, cmd := range root.Commands() {
		if cmd.HasSubCommands() {
			groups.WriteString(item("`"+cmd.Name()+"`", cmd.Name()+" ", leaves(cmd)))
		} else {
			single = append(single, leaves(cmd)...)
		}
	}
	return item("`"+root.Name()+"`", "", single) + groups.String()
}

func section(cmd *cobra.Command, shared map[string]flagHelp) string {
	usage, items := strings.TrimSuffix(cmd.UseLine(), " [flags]"), ""
	for _, f := range flagsOf(cmd) {
		switch {
		case !cmd.Flags().SortFlags: // The order of serve's flags groups them by subject, so its list stays whole.
			items += f.item()
		case shared[f.name] == f:
			usage += " [" + f.syntax + "]"
		default:
			items += f.item()
		}
	}
	for line := range strings.Lines(cmd.Example) {
		// An example with at most one flag, and no shell syntax or KEY=VALUE, only repeats the usage line and that flag's item.
		if strings.Count(line, " --") > 1 || strings.ContainsAny(line, "|<>*=") {
			items += "- Example: `" + strings.TrimSpace(line) + "`\n"
		}
	}
	about := cmp.Or(cmd.Long, cmd.Short+".")
	var links []string
	for _, help := range sharedHelp {
		if before, after, found := strings.Cut(about, help.text); found {
			about, links = strings.TrimSpace(before)+after, append(links, linkTo(help.title, help.title))
		}
	}
	head := "`" + strings.TrimPrefix(usage, cmd.Root().Name()+" ") + "`"
	if len(links) > 0 {
		head += " (see also " + strings.Join(links, ", ") + ")"
	}
	if items != "" {
		items = "\n" + items
	}
	// The backslash after the usage line is Markdown's line break.
	return fmt.Sprintf("\n## %s\n\n%s\\\n%s\n%s", nameOf(cmd), head, prose(about), items)
}

func defaultOf(f *pflag.Flag) string {
	switch f.DefValue {
	case "", "0", "false", "[]":
		return ""
	case "the host's name":
		return " (default: " + f.DefValue + ")"
	default:
		return " (default `" + f.DefValue + "`)"
	}
}

// prose makes help text safe for Markdown. A paragraph with indented lines keeps its layout.
func prose(text string) string {
	paragraphs := strings.Split(text, "\n\n")
	for i, paragraph := range paragraphs {
		if strings.Contains(paragraph, "\n  ") {
			paragraphs[i] = "```\n" + paragraph + "\n```"
		} else {
			paragraphs[i] = strings.ReplaceAll(paragraph, "<", `\<`)
		}
	}
	return strings.Join(paragraphs, "\n\n")
}
