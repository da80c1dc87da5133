"""The page's style sheet."""

CSS = """
:root {
  color-scheme: light dark;
  --page: #f5f6f8; --card: #fff; --text: #1b1f27; --faint: #5b6472; --rule: #e1e4ea; --differs: #fdf0c8;
  --run0: #1f6fd6; --run1: #d9600f; --run2: #12895c; --run3: #b83d8f;
  --run4: #7551d1; --run5: #94770a; --run6: #0c8799; --run7: #cc3340;
  --data: #e9a825; --compute: #2a9d8f; --exchange: #8567d6; --waiting: #b4bbc7; --callbacks: #df6b83;
}
@media (prefers-color-scheme: dark) {
  :root {
    --page: #101318; --card: #1a1e26; --text: #e6e9ef; --faint: #9ba4b4; --rule: #2d333f; --differs: #4a3e17;
    --run0: #64a8ff; --run1: #ff9b54; --run2: #4cd19a; --run3: #f080c8;
    --run4: #b098ff; --run5: #dcc452; --run6: #4fd0e0; --run7: #ff7b84;
    --data: #e9b44c; --compute: #35ab9c; --exchange: #9b82e6; --waiting: #586173; --callbacks: #e57f95;
  }
}
* { box-sizing: border-box; }
body {
  max-width: 1280px; margin: 0 auto; padding: 20px 24px 48px; background: var(--page); color: var(--text);
  font: 14px/1.45 system-ui, sans-serif; overflow-wrap: anywhere;
}
h1 { margin: 0; font-size: 22px; }
h2 { margin: 24px 0 8px; font-size: 16px; }
h3, figcaption { margin: 0 0 6px; font-size: 14px; font-weight: 600; }
.note { margin: 2px 0 10px; color: var(--faint); font-size: 13px; }
small { color: var(--faint); font-size: 12px; font-weight: 400; }
.card { margin: 0; padding: 12px 14px; border: 1px solid var(--rule); border-radius: 8px; background: var(--card); }
.grid { display: grid; gap: 12px; grid-template-columns: repeat(auto-fill, minmax(min(290px, 100%), 1fr)); }
.grid.wide { grid-template-columns: repeat(auto-fill, minmax(min(480px, 100%), 1fr)); }
.grid + * { margin-top: 12px; }
svg { display: block; width: 100%; font-size: 9.5px; stroke-linejoin: round; }
.scrolls { padding: 4px 6px; overflow-x: auto; }
table { width: 100%; border-collapse: collapse; font-variant-numeric: tabular-nums; overflow-wrap: break-word; }
th, td { padding: 5px 8px; text-align: left; vertical-align: top; }
th { color: var(--faint); font-size: 13px; font-weight: 600; }
td { border-top: 1px solid var(--rule); }
td:first-child { white-space: nowrap; }
mark { padding: 1px 4px; margin: 0 -4px; border-radius: 4px; background: var(--differs); color: inherit; }
.legend { display: flex; flex-wrap: wrap; gap: 0 14px; margin: 4px 0; font-size: 12px; }
.line, .patch { display: inline-block; margin-right: 6px; vertical-align: middle; }
.line { width: 18px; border-top-width: 3px; }
.patch { width: 10px; height: 10px; border-radius: 2px; }
.bar { display: flex; height: 14px; margin: 2px 0 8px; border-radius: 3px; overflow: hidden; }
.device { display: flex; flex-wrap: wrap; justify-content: space-between; gap: 0 12px; font-size: 12px; }
"""
